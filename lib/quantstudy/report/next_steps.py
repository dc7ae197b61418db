"""What to try for a scheme that is outside the accuracy budget, and whether calibrating it helped at all."""

from collections.abc import Iterator

from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, Interval, ratio_of_totals
from quantstudy.config.fields import AUTO
from quantstudy.report.findings import measured_sizes
from quantstudy.report.wording import with_interval
from quantstudy.runs.records import Scores
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_bytes

_FEW_BITS = 5


def what_to_try(name: str, results: Results, judgements: dict[str, Judgement]) -> str:
    """For a scheme outside the budget: what this run shows to keep it, or else a recipe that it has not tried."""
    scheme = results.plan.scheme(name)
    if not scheme.is_quantized:
        return "Its weights are whole, so the loss comes from its server's settings, such as the KV cache's type."
    sizes = measured_sizes(results)
    kept = [other for other, own in judgements.items() if own.grade in ("shown", "no-loss-found")]
    kept = [other for other in kept if results.plan.scheme(other).is_quantized and other in sizes]
    if kept:
        smallest = sizes[kept].idxmin()
        return f"`{smallest}` keeps the budget, in {format_bytes(sizes[smallest])}."
    better = ["gptq"] if (scheme.weights.stored_bits or 8) < _FEW_BITS else ["smoothquant"]
    tried = {other.weights.method for other in results.plan.schemes}
    untried = [f"`{method}`" for method in (*better, AUTO) if method not in tried]
    return f"Try {' or '.join(untried)}." if untried else "Try `auto` with more `bits`, or a lower budget."


def worse_than_rounding(results: Results) -> Iterator[str]:
    """A warning for each calibrated scheme that diverges more than one of its format that was only rounded."""
    scored = [scheme for scheme in results.plan.schemes if scheme.name in results.scores and scheme.weights.bits]
    for scheme in (scheme for scheme in scored if scheme.calibration and not scheme.weights.search):
        for rounded in (other for other in scored if not other.calibration and _format(other) == _format(scheme)):
            ratio = _kl_ratio(results.scores[scheme.name], results.scores[rounded.name])
            if ratio and ratio.low > 1:
                yield (
                    f"Calibrating made `{scheme.name}` worse: it diverges {with_interval(ratio, 'x')} as much as "
                    f"`{rounded.name}`, which is only rounded. Calibrate on more text, and on text like your traffic."
                )
                break


def _format(scheme: Scheme) -> tuple[object, ...]:
    weights = scheme.weights
    method = method_of(weights)
    has_quantized_activations = bool(method and method.quantizes_activations)
    return weights.bits, weights.group_size, weights.ignore, has_quantized_activations, scheme.settings.kv_cache_dtype


def _kl_ratio(ours: Scores, theirs: Scores) -> Interval | None:
    """Paired by document, over the documents that both have begun each task with."""
    own_kl: list[float] = []
    other_kl: list[float] = []
    for task in ours.tasks:
        other = theirs.task(task.task)
        if not (task.divergence and other and other.divergence):
            continue
        count = min(len(task.divergence.kl), len(other.divergence.kl))
        if task.divergence.tokens[:count] == other.divergence.tokens[:count]:
            own_kl += task.divergence.kl[:count]
            other_kl += other.divergence.kl[:count]
    return Estimate.of_mean(ratio_of_totals(own_kl, other_kl)).interval() if sum(other_kl) > 0 else None
