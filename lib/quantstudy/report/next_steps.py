"""What to try for a scheme that is outside the accuracy budget, and whether calibrating it helped at all."""

import math
from collections.abc import Iterator

from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, Interval, ratio_of_totals
from quantstudy.config.fields import AUTO
from quantstudy.report.wording import with_interval
from quantstudy.runs.records import Scores
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme

_FEW_BITS = 5


def what_to_try(name: str, results: Results, judgements: dict[str, Judgement]) -> str:
    """For a scheme outside the budget: the nearest better thing that this study has not ruled out."""
    scheme = results.plan.scheme(name)
    search = scheme.weights.search
    if search and search.choice:
        bits = math.ceil(2 * search.point(search.choice).bits + 1) / 2
        return (
            f"Give it more room with `{{scheme: auto, bits: {min(bits, 15):g}}}`, or calibrate on text like the tasks'."
        )
    if not scheme.is_quantized:
        return "Its weights are whole, so the loss comes from its server's settings, such as the KV cache's type."
    outside = {other for other, judgement in judgements.items() if judgement.grade == "outside"}
    for better in _better_recipes(scheme, bool(results.machine.gpus)):
        tried = _plain_use_of(better, results)
        if not tried:
            return f"Try `{better}`, which usually loses less at this size, or `auto`, which searches for what fits."
        if tried in judgements and tried not in outside and judgements[tried].grade != "open":
            return f"`{tried}` is about this size, and keeps the budget."
    searched = _plain_use_of(AUTO, results)
    if not searched:
        return "Add `auto` to `schemes`: it gives more bits to the layers that need them."
    if searched in judgements and judgements[searched].grade in ("shown", "no-loss-found"):
        return f"`{searched}` keeps the budget, by giving more bits to the layers that need them."
    return "Try `auto` with more `bits`, or a lower budget."


def _better_recipes(scheme: Scheme, on_gpu: bool) -> list[str]:
    method = method_of(scheme.weights)
    own = scheme.weights.method
    if (scheme.weights.stored_bits or 8) < _FEW_BITS:
        return [] if own in ("gptq", "awq") else ["gptq"]
    if method and method.quantizes_activations:
        return [name for name in ("smoothquant", "w8a16" if on_gpu else "int8wo") if name != own]
    return []


def _plain_use_of(method: str, results: Results) -> str | None:
    """The study's scheme of this method. A search for a size does not stand for one for the budget."""
    for scheme in results.plan.schemes:
        if scheme.weights.method == method and not (scheme.weights.search and scheme.weights.search.bits):
            return scheme.name
    return None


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
    return weights.bits, weights.group_size, weights.ignore, has_quantized_activations, scheme.server.kv_cache_dtype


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
