"""This module finds what should make a reader trust a figure less, and says it in plain words."""

from collections.abc import Iterable, Iterator

from quantstudy.analysis.accuracy import is_right_or_wrong
from quantstudy.analysis.capacity import falls_behind
from quantstudy.analysis.frames import Results
from quantstudy.analysis.intervals import Estimate, Interval, ratio_of_totals
from quantstudy.analysis.observations import DRIFT
from quantstudy.analysis.ratios import request_cost
from quantstudy.report.advice import thinking_changes
from quantstudy.report.wording import name_some, with_interval
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.recipes import TABLE_NAMES
from quantstudy.schemes.scheme import Scheme

_BUSY_CLIENT = 0.8
_OTHER_LOAD = 0.1
_CLOCK_TICKS = 0.05  # seconds: the system counts processor time too coarsely to show less
_NEAR_ZERO = 0.05
_UNEQUAL_HITS = 0.05
_UNPROVED = {
    "layers": "which layers are quantized, and by which kernel. Only vLLM's config says that the model is",
    "size": "the size of the weights. They were weighed after kernels had repacked them, which can hide some",
    "mode": "whether the model was compiled and ran in CUDA graphs. Only vLLM's config says so",
    "divergence": "that the modes predict alike. Scores are from vLLM's prompt log-probabilities, with no divergence",
}


class Pressing(str):
    """A caution that could change the choice, and so stands on the first screen."""


def find_cautions(results: Results) -> list[str]:
    kinds = [_about_servers, worse_than_rounding, _about_sampling, _about_serving, about_drift, _about_accuracy]
    return [caution for kind in kinds for caution in kind(results)]


def _named(names: Iterable[object]) -> str:
    return name_some([f"`{name}`" for name in dict.fromkeys(names)])


def _about_servers(results: Results) -> Iterator[str]:
    for key in results.keys:
        for death in results.deaths(key):
            yield f"The server of {key} died while {death.stage}, which cost no figure. {death.meaning}"
    if any(outcome.pauses for outcome in results.evidence.outcomes):
        yield "The study was paused, as a suspended job is. The timings that this interrupted were taken again."
    for block in results.held_up:
        yield (
            f"One batch of requests to {block.key} at `{block.workload}` took {block.seconds:.3g} s, far beyond all "
            "its others, so it counts in no figure. The samples keep it."
        )
    proofs = {key: proof for key in results.keys if (proof := results.proof(key))}
    for part, unproved in _UNPROVED.items():
        if lacking := _named(key for key, proof in proofs.items() if part in proof.unproved):
            yield Pressing(f"Not proved for {lacking}, as this vLLM lacks a hook that quantstudy reads: {unproved}.")
    for scheme, proof in {key.scheme: proof for key, proof in proofs.items()}.items():
        if proof.quantized_share and any(layer.is_experts and not layer.quantized for layer in proof.layers):
            yield f"{scheme} leaves experts unquantized: it covers only {proof.quantized_share:.0%} of the parameters."


def worse_than_rounding(results: Results) -> Iterator[str]:
    """Warns of each calibrated scheme that diverges more than one of its format that was only rounded."""
    scored = [scheme for scheme in results.plan.schemes if scheme.name in results.scores and scheme.weights.bits]
    rounded = {_format(scheme): scheme.name for scheme in scored if not scheme.calibration}
    for scheme in scored:
        if scheme.calibration and not scheme.weights.search and (other := rounded.get(_format(scheme))):
            ratio = _kl_ratio(results, scheme.name, other)
            if ratio and ratio.low > 1:
                yield (
                    f"Calibrating made `{scheme.name}` worse: it diverges {with_interval(ratio, 'x')} as much as "
                    f"`{other}`, which is only rounded. Calibrate on more text, and on text like your traffic."
                )


def _format(scheme: Scheme) -> tuple[object, ...]:
    weights = scheme.weights
    method = method_of(weights)
    has_quantized_activations = bool(method and method.quantizes_activations)
    tables = [(weights.reach.bits or {}).get(table) for table in TABLE_NAMES]
    ignored = (*weights.ignore, *tables)
    return weights.bits, weights.group_size, ignored, has_quantized_activations, scheme.settings.kv_cache_dtype


def _kl_ratio(results: Results, scheme: str, other: str) -> Interval | None:
    """Divides one scheme's KL by another's, paired over the items that both have read."""
    items = results.items.dropna(subset="kl")
    both = items[items["scheme"] == scheme].merge(items[items["scheme"] == other], on=["task", "item", "tokens"])
    ours, theirs = both["kl_x"] * both["tokens"], both["kl_y"] * both["tokens"]
    return Estimate.of_mean(ratio_of_totals(ours, theirs)).interval() if theirs.sum() > 0 else None


def _about_sampling(results: Results) -> Iterator[str]:
    if not results.blocks:
        return
    study = results.study
    late = _named(timing.workload for timing in results.evidence.timings if timing.stopped_by == "time")
    if study.precision and late:
        yield f"In {late}, time ran out before a precision of ±{study.precision:.1%}. Raise `timing_seconds`."
    bases = set(results.figures.query("unit == 'x'")["basis"])
    if "unpaired" in bases:
        yield "Servers were timed one after another, so a change in the machine's speed can pass for a speedup."
    searching = {search.group for search in results.searches}
    if len({block.machine for block in results.blocks if block.group in searching}) > 1:
        yield "The highest rates were searched on different nodes of one kind, so the verdict on them spans machines."


def _about_serving(results: Results) -> Iterator[str]:
    blocks = results.blocks
    if unsteady := _named(outcome.key for outcome in results.evidence.outcomes if outcome.became_steady is False):
        yield f"Warming up never became steady for {unsteady}, so its first times may be slow."
    if preempting := _named(block.key for block in blocks if block.preemptions):
        yield Pressing(f"{preempting} pre-empted requests for lack of KV cache, which is slow. Lower the concurrency.")
    if busy := _named(block.workload for block in blocks if block.client_cpu_share > _BUSY_CLIENT):
        yield Pressing(f"In {busy} the client kept a core busy, so it may have been the limit. Lower the concurrency.")
    if void := _named(search.key for search in results.searches if any(probe.is_void for probe in search.probes)):
        yield Pressing(f"A load test of {void} does not count, as the client fell behind. Give it a free core.")
    if cut := _named(block.workload for block in blocks if block.cut_prompts or block.cut_answers):
        yield f"In {cut} some of your prompts were cut, or their answers, by `input_tokens` or the model's context."
    if refusing := _named(block.key for block in blocks if block.refused):
        yield Pressing(f"{refusing} refused some requests, as too long or malformed. Those have no times.")
    for workload in results.workloads:
        behind = [key for key in results.keys if falls_behind(results.blocks_of(workload.name, key))]
        if behind and workload.rate:
            yield (
                f"{_named(behind)} could not keep up with `{workload.name}`: the queue kept growing, so "
                "those latencies would be higher still in a longer test."
            )
        hits = results.pick(workload.name, "prefix_hit_rate")["value"]
        if hits.max() - hits.min() > _UNEQUAL_HITS:
            yield Pressing(
                f"In `{workload.name}` the prefix cache served from {hits.min():.0%} to {hits.max():.0%} of the "
                "prompts, so the variants did unequal work. One with a smaller KV cache keeps fewer prefixes."
            )
    at_a_rate = [block for block in blocks if block.rate]
    if brief := _named(block.workload for block in at_a_rate if 2 * request_cost(block) > 1000 * block.seconds):
        yield f"The load of {brief} lasted hardly longer than one request, so it was never steady. Raise `requests`."
    cores = results.machine.cores
    crowded = [
        block for block in blocks if block.other_cpu_seconds > max(_OTHER_LOAD * cores * block.seconds, _CLOCK_TICKS)
    ]
    if len(crowded) > _OTHER_LOAD * len(blocks):
        yield Pressing(f"Other programs used the processor during {len(crowded)} of {len(blocks)} timings. Stop them.")
    if shared := _named(block.key for block in blocks if block.foreign_gpu_processes):
        yield Pressing(f"Another process was on the GPU while {shared} ran. End it, or choose other `devices`.")


def about_drift(results: Results) -> Iterator[str]:
    """Warns of a change in the machine's speed between groups, which cancels only if servers take turns."""
    if not results.blocks:
        return
    takes_turns = any(len({block.key for block in timing.blocks}) > 1 for timing in results.evidence.timings)
    starts = results.samples.groupby(["scheme", "mode", "workload", "group"])["e2el_ms"].median()
    by_variant = starts.groupby(["scheme", "mode", "workload"])
    ratio = (by_variant.max() / by_variant.min()).max()
    if ratio > DRIFT and takes_turns:
        yield (
            f"The machine's speed changed by {ratio - 1:.0%} during the study. Times are as they were measured, so "
            "compare variants by their speedups, which come from servers that took turns."
        )
    elif ratio > DRIFT:
        yield Pressing(
            f"The machine drifted: one variant's speed differed by {ratio - 1:.0%} between its starts. Servers "
            "ran one at a time, so the intervals of speedups allow for that, but it cannot be taken out."
        )


def _about_accuracy(results: Results) -> Iterator[str]:
    tasks = [task for scores in results.scores.values() for task in scores.tasks if not task.own]
    for task, metric in results.leading_metrics():
        if is_right_or_wrong(metric) and metric.value < _NEAR_ZERO:
            yield Pressing(
                f"The reference scores only {metric.value:.0%} on `{task.task}`, so it has little to lose "
                "there. Check the task's format and `chat_template`, or name another `metric`."
            )
    if len({(task.task, len(task.items)) for task in tasks}) > len({task.task for task in tasks}):
        yield (
            "Schemes answered different numbers of items, as each stopped once it was decided or out of time. "
            "Compare their recoveries, each of which is against the reference on the same items, and not their scores."
        )
    if windowed := _named(task.task for task in tasks if task.in_windows):
        yield (
            f"The documents of {windowed} were scored in windows, so their perplexity is higher than published ones. "
            "For those, set `limit: null`."
        )
    for name in dict.fromkeys(task.task for task in tasks):
        if truncated := max(task.truncated_prompts for task in tasks if task.task == name):
            yield f"In `{name}`, {truncated} prompts lost their beginning. Raise `context_length`."
        if cut_off := max(task.cut_off_answers for task in tasks if task.task == name):
            yield f"In `{name}`, up to {cut_off} answers were cut off. Raise `max_gen_tokens` or `thinking_tokens`."
    for scheme in results.schemes:
        yield from thinking_changes(results, scheme)
