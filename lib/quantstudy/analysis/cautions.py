"""What should make a reader trust a figure less, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from quantstudy.analysis.results import Results

_DRIFT = 1.1
_BUSY_CLIENT = 0.8
_OTHER_LOAD = 0.1
_CLOCK_TICKS = 0.05  # seconds: the system counts processor time too coarsely to show less
_FEW_ITEMS = 200
_SAMPLES_FOR = {"p99": 368, "p10 and p90": 36}  # with fewer, no 95% interval from the samples' order reaches it


def find_cautions(results: Results) -> list[str]:
    return [*_about_timing(results), *_about_drift(results), *_about_accuracy(results), *_about_experts(results)]


def _about_timing(results: Results) -> Iterator[str]:
    if not results.blocks:
        return
    yield "Speed intervals come from one start of each server. Another start of the same server can differ by more."
    counts = results.samples.groupby(["workload", "scheme", "mode"], sort=False).size().groupby("workload", sort=False)
    for workload, fewest in counts.min().items():
        if unsupported := [name for name, needed in _SAMPLES_FOR.items() if fewest < needed]:
            yield (
                f"`{workload}` has as few as {fewest} requests for a variant, too few for {', '.join(unsupported)}: "
                "read those as the extremes seen, whose intervals are too narrow. Raise `rounds` or `requests`."
            )
    preempted: Counter[str] = Counter()
    for block in results.blocks:
        preempted[str(block.key)] += block.preemptions
    for variant, count in (+preempted).items():
        yield f"{variant} pre-empted {count} requests for lack of KV cache, which slowed it. Lower the concurrency."
    for workload in dict.fromkeys(block.workload for block in results.blocks if block.client_cpu_share > _BUSY_CLIENT):
        yield f"In `{workload}` the client kept a core busy, so it may have been the limit. Lower the concurrency."
    if not all(block.joules for block in results.blocks):
        yield "Energy is missing where this machine gave no counter to read (NVML, or RAPL, which often needs root)."
    cores = results.plan["machine"]["cores"]
    crowded = np.mean(
        [block.other_cpu_seconds > max(_OTHER_LOAD * cores * block.seconds, _CLOCK_TICKS) for block in results.blocks]
    )
    if crowded > _OTHER_LOAD:
        yield f"Other programs used the processor during {crowded:.0%} of the blocks. Stop them for steadier figures."
    for variant in dict.fromkeys(str(block.key) for block in results.blocks if block.foreign_gpu_processes):
        yield f"Another process was on the GPU while {variant} was timed. End it, or choose other `devices`."
    bases = set(results.figures.query("unit == 'x'")["basis"])
    if "chained" in bases:
        yield "Some variants were never up together. Their ratios are chained through a third, and so are less sure."
    if "unpaired" in bases:
        yield "Servers ran one after another, so their ratios are unpaired: drift between them does not cancel."


def _about_drift(results: Results) -> Iterator[str]:
    seconds: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for block in results.blocks:
        seconds[str(block.key), block.workload][block.group].append(block.seconds)
    medians = {name: [float(np.median(times)) for times in groups.values()] for name, groups in seconds.items()}
    ratio, (variant, workload) = max(
        ((max(times) / min(times), name) for name, times in medians.items()), default=(1, "--")
    )
    if ratio > _DRIFT:
        yield (
            f"The machine drifted: {variant} at `{workload}` differed by {ratio - 1:.0%} between groups. "
            "Paired ratios cancel that; milliseconds from different groups do not."
        )


def _about_accuracy(results: Results) -> Iterator[str]:
    tasks = [task for scores in results.scores.values() for task in scores.tasks]
    if tasks and (most := max(len(task.items) for task in tasks)) < _FEW_ITEMS:
        yield f"No task has more than {most} items, so only large changes in accuracy can show. Raise `limit`."
    for name in dict.fromkeys(task.task for task in tasks):
        if truncated := max(task.truncated_prompts for task in tasks if task.task == name):
            yield f"In `{name}`, {truncated} prompts lost their beginning. Raise `context_length`."
        if cut_off := max(task.cut_off_answers for task in tasks if task.task == name):
            yield f"In `{name}`, up to {cut_off} of a scheme's answers were cut off. Raise the task's `max_gen_tokens`."


def _about_experts(results: Results) -> Iterator[str]:
    proofs = {key.scheme: proof for key in results.keys if (proof := results.proof(key))}
    for scheme, proof in proofs.items():
        if proof.quantized_share and any(layer.is_experts and not layer.quantized for layer in proof.layers):
            yield f"{scheme} leaves experts unquantized: it covers only {proof.quantized_share:.0%} of the parameters."
