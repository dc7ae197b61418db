"""What to try for a scheme that is outside the accuracy budget, and whether calibrating it helped at all."""

from collections.abc import Iterator

from quantstudy.analysis.budget import Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, Interval, ratio_of_totals
from quantstudy.analysis.verdict import Verdict
from quantstudy.config.fields import AUTO
from quantstudy.report.evidence import describe_criterion, what_would_settle, worst_slice_of
from quantstudy.report.findings import measured_sizes
from quantstudy.report.wording import name_some, number, with_interval
from quantstudy.runs.records import Scores
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_bytes

_FEW_BITS = 5


def describe_rejections(results: Results, verdict: Verdict) -> list[str]:
    """For each scheme that is outside or open: by what, where it is worst, and any cause that the run points to."""
    sentences = []
    for name, judgement in verdict.judgements.items():
        if judgement.grade in ("outside", "open") and (deciding := judgement.deciding):
            worst = worst_slice_of(name, results) if deciding.measure == "kl" and not deciding.slice else None
            where = f", and {number(worst[1].value)} on its worst slice, `{worst[0]}`" if worst else ""
            is_open = judgement.grade == "open"
            cause = what_would_settle(judgement, results) if is_open else likely_cause(name, results, judgement)
            sentences.append(f"{name} is {judgement.grade}: {describe_criterion(deciding)}{where}. {cause}".strip())
    return sentences


def likely_cause(name: str, results: Results, judgement: Judgement) -> str:
    """What is wrong, where that is something other than the rounding of its weights."""
    missed = {criterion.measure for criterion in judgement.criteria if criterion.status == "outside"}
    for task in results.own_answers(name):
        assert task.own
        if count := task.own.other_prompts:
            return f"It makes another prompt of {count:,} of {len(task.items):,} requests: check its chat template."
        if task.own.would_not_end >= max(2, task.own.ended / 2):
            ends = f"{task.own.would_not_end:,} of the {task.own.ended:,} answers that the reference ended"
            return f"It would not end {ends}: check the weights of its end-of-sequence token."
    if "kl" not in missed and missed & {"tool_call_agreement", "valid_call_rate", "tool_argument_agreement"}:
        return "It predicts as the reference does, so check its server's tool parser, `tool_call_parser`."
    if "kl" not in missed and "unfinished_rate" in missed:
        return "It predicts its answers' ends, so check which end-of-sequence token its config and tokenizer name."
    ours, theirs = (results.plan.scheme(own).settings for own in (name, results.reference or name))
    if "decode_kl" in missed or ours.kv_cache_dtype != theirs.kv_cache_dtype:
        return f"Check its KV cache, which is `{ours.kv_cache_dtype}`."
    settings = [own.flags | own.env for own in (ours, theirs)]
    differing = [f"`{key}`" for key in settings[0] | settings[1] if settings[0].get(key) != settings[1].get(key)]
    return f"Its server differs from the reference's in {name_some(differing)}." if differing else ""


def what_to_try(name: str, results: Results, judgements: dict[str, Judgement]) -> str:
    """For a scheme outside the budget: its cause, what this run shows to keep it, or a recipe that it has not tried."""
    scheme = results.plan.scheme(name)
    cause = likely_cause(name, results, judgements[name])
    if cause or not scheme.is_quantized:
        return cause or "Its weights are not quantized, so check that they are the model's, and its dtype."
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
