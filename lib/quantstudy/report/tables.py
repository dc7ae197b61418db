"""This module makes the report's tables, and the findings that head them. A table that has no data is empty."""

import math
from pathlib import Path

import pandas as pd

from quantstudy.analysis.accuracy import WIDEST_SHOWN, leading_metric
from quantstudy.analysis.closeness import BEHAVIOURS
from quantstudy.analysis.frames import Results
from quantstudy.analysis.metrics import LATENCIES, METRICS, MODE_CHECK, PERCENTILES
from quantstudy.config.study import repeated
from quantstudy.config.workloads import Workload
from quantstudy.errors import BadInputError, suggest
from quantstudy.report.advice import Advice
from quantstudy.report.paper import Table
from quantstudy.report.wording import GRADES, MISSING, Cell, describe_task, estimated, exact, number, side_by_side
from quantstudy.runs.records import TaskScore, VariantKey
from quantstudy.units import format_bytes

_TOP_OPERATORS = 4
_MOST_TASKS = 6  # in the overview
_THROUGHPUTS = ["request_throughput", "total_token_throughput", "output_throughput"]

Columns = dict[str, pd.Series]


def _variants(results: Results) -> pd.DataFrame:
    return results.variants.set_index(["scheme", "mode"])


def _by_variant(results: Results, columns: Columns) -> pd.DataFrame:
    return side_by_side(columns, _variants(results).index)


def _by_scheme(results: Results, columns: Columns) -> pd.DataFrame:
    return side_by_side(columns, pd.Index(results.schemes, name="scheme"))


def _timed(results: Results, workload: Workload | None, metrics: list[str], is_named: bool = False) -> Columns:
    """Returns a column for each metric at a workload, whose heading names the workload if `is_named`."""
    if not workload:
        return {}
    columns = {}
    for metric in metrics:
        heading = f"{workload.name}: {METRICS[metric].label}" if is_named else METRICS[metric].label
        columns[heading] = estimated(results.pick(workload.name, metric))
    return columns


def _scored(results: Results, task: str, metric: str) -> pd.Series:
    return estimated(results.pick(task, metric), by_mode=False)


def _item_counts(results: Results, task: str, heading: str) -> Columns:
    """Returns a column of each scheme's number of items, if they differ."""
    counts = {scheme: len(found.items) for scheme, scores in results.scores.items() if (found := scores.task(task))}
    return {heading: exact(pd.Series(counts, dtype=float), "{:,.0f}".format)} if len(set(counts.values())) > 1 else {}


def overview_table(results: Results) -> pd.DataFrame:
    variants = _variants(results)
    light, heavy = results.lightest, results.heaviest
    columns = {"status": variants["status"]} if len(results.measured) != len(variants) else {}
    columns["weights"] = exact(variants["weight_bytes"], format_bytes)
    for key in results.measured:
        if (scheme := results.plan.scheme(key.scheme)).is_simulated and scheme.weights.bits:
            columns["weights"][key] = Cell(f"{scheme.weights.bits:g} bits, as stated", math.nan)
    if light:
        columns[f"{light.name}: ms/request"] = estimated(results.pick(light.name, "median_e2el_ms"))
        columns[f"{light.name}: speedup"] = estimated(results.speedups(light, of_requests=True)[1])
    if heavy and (heavy != light or heavy.concurrency > 1):
        label = "throughput speedup" if heavy == light else "speedup"
        columns[f"{heavy.name}: tokens/s"] = estimated(results.pick(heavy.name, "output_throughput"))
        columns[f"{heavy.name}: {label}"] = estimated(results.speedups(heavy)[1])
    for workload in results.workloads:
        metrics = ["confirmed_rate", "replicas", "cost_per_hour", "acceptance_rate"]
        columns |= _timed(results, workload, metrics, is_named=True)
    for task in results.own_answers(results.reference):
        columns[f"{task.task}: KL"] = _scored(results, task.task, "kl")
        columns |= _item_counts(results, task.task, f"{task.task}: requests for that KL")
    for task, metric in results.leading_metrics()[:_MOST_TASKS]:
        columns[f"{task.task}: recovery"] = _scored(results, task.task, f"recovery_{metric.name}")
    grades = {name: GRADES[judgement.grade] for name, judgement in results.decision.judgements.items()}
    table = _by_variant(results, columns | {"accuracy": pd.Series(grades, dtype=object)})
    if "status" in table:  # a scheme's accuracy says nothing of a mode that did not run
        table.loc[table["status"].isin(["skipped", "failed"]), table.columns[3:]] = MISSING
    return table


def variants_finding(results: Results) -> str:
    counts = results.variants["status"].value_counts()
    return f"{counts.get('measured', 0)} of {counts.sum()} variants were measured"


def proof_table(results: Results) -> pd.DataFrame:
    variants = _variants(results).dropna(subset="linear_layers")
    layers = variants["quantized_layers"].astype(str) + " of " + variants["linear_layers"].astype(str)
    columns = {
        "quantized layers": layers,
        "of parameters": exact(variants["quantized_share"], "{:.0%}".format),
        "compiled": variants["compiled"].map({True: "yes", False: "no"}),
        "CUDA graphs": variants["cudagraph_mode"].where(variants["cudagraph_mode"] != "NONE"),
        METRICS["mode_kl"].label: estimated(results.pick(MODE_CHECK, "mode_kl")),
    }
    return _by_variant(results, columns)


def compile_table(results: Results) -> pd.DataFrame:
    variants = _variants(results).query("compiled.fillna(False)")
    columns = {
        "start-up (s)": exact(variants["startup_seconds"], number),
        "compiling (s)": exact(variants["compile_seconds"], number),
    }
    for workload in (results.lightest, results.heaviest):
        columns |= _timed(results, workload, ["compile_payback_tokens"], is_named=True)
    return _by_variant(results, columns)


def resources_table(results: Results) -> pd.DataFrame:
    variants = _variants(results)
    peak_label, peaks = "peak memory", variants["peak_bytes"]
    if results.machine.gpus and variants["kv_cache_bytes"].notna().any():  # the cache fills whatever is left
        beside = peaks - variants["kv_cache_bytes"]  # later releases of vLLM hold it where the peak does not count it
        peak_label, peaks = "peak memory, less the KV cache", beside.where(beside >= variants["weight_bytes"], peaks)
    columns = {
        "weights": exact(variants["weight_bytes"], format_bytes),
        "bits per weight": exact(variants["bits_per_weight"], number),
        "KV cache (tokens)": exact(variants["kv_cache_tokens"], "{:,.0f}".format),
        peak_label: exact(peaks, format_bytes),
        "quantizing (s)": exact(variants["quantize_seconds"], number),
        "start-up (s)": exact(variants["startup_seconds"], number),
    }
    metrics = ["energy_per_output_token", "cost_per_million_output_tokens"]
    return _by_variant(results, columns | _timed(results, results.heaviest or results.lightest, metrics))


def causes_table(results: Results) -> pd.DataFrame:
    alone = next((workload for workload in results.workloads if workload.is_single_user), None)
    metrics = ["prefill_throughput", "decode_throughput", "decode_bandwidth", "bandwidth_utilization"]
    return _by_variant(results, _timed(results, alone, metrics))


def slow_schemes(results: Results) -> list[str]:
    """Gives a sentence of cause for each scheme that is clearly slower than the reference for one user."""
    workload = next((workload for workload in results.workloads if workload.is_single_user), None)
    if not workload:
        return []
    over, speedups = results.speedups(workload)
    rivals = speedups[speedups["scheme"] != results.reference]
    best_modes = rivals.sort_values("value").drop_duplicates("scheme", keep="last")
    slow = best_modes[best_modes["high"] < 1].itertuples()
    return [_cause(results, workload, VariantKey(row.scheme, row.mode), over, row.value) for row in slow if over]


def _cause(results: Results, workload: Workload, key: VariantKey, over: VariantKey, speedup: float) -> str:
    """Names the part of a request in which the variant loses more time, and what limits it there."""
    prefill, decode = (results.scale(workload).speedups[f"{part}_speedup"] for part in ("prefill", "decode"))
    prefill_times, decode_times = (math.exp(each.log_costs[key] - each.log_costs[over]) for each in (prefill, decode))
    first_token, whole = (results.value(over, workload, f"median_{kind}_ms") for kind in ("ttft", "e2el"))
    opening = f"{key} is {speedup:.2f}× as fast as {over}"
    if (prefill_times - 1) * first_token > (decode_times - 1) * (whole - first_token):
        limit = "arithmetic limits that part, and smaller weights save none of it"
        return f"{opening}, mostly since its prefill takes {prefill_times:.1f}× as long: {limit}."
    ours, theirs = (results.value(each, workload, "bandwidth_utilization") for each in (key, over))
    decoding = f"{opening}, mostly since each token takes {decode_times:.1f}× as long"
    if not ours < theirs:
        return f"{decoding}."
    return f"{decoding}: its kernel is the limit, and uses {ours:.0%} of the memory bandwidth against {theirs:.0%}."


def cause_finding(results: Results) -> str:
    highest = results.figures.query("metric == 'bandwidth_utilization'").nlargest(1, "value")
    rows = highest.query(f"100 * (high - low) <= {WIDEST_SHOWN}")
    if rows.empty:
        return "Each variant's speed comes from its kernel"
    bandwidth = number((results.memory_bandwidth or 0) / 1e9)
    return f"Decoding uses up to {rows['value'].max():.1%} of the {bandwidth} GB/s that the memory can deliver"


def explanations_table(results: Results) -> pd.DataFrame:
    """Lists each variant's kernel, and how its speedup divides into reading the prompt and decoding."""
    if not (workload := results.lightest):
        return pd.DataFrame()
    whole = "latency_speedup" if "latency_speedup" in results.scale(workload).speedups else "speedup"
    ratios = _timed(results, workload, [whole, "prefill_speedup", "decode_speedup"])
    return _by_variant(results, {"kernel": _variants(results)["kernel"]} | ratios)


def operators_table(results: Results) -> pd.DataFrame:
    profiles = [profile for profile in results.evidence.profiles if profile.seconds]
    rows = []
    for profile in profiles:
        row = profile.key._asdict() | {"workload": profile.workload}
        for rank, operator in enumerate(profile.operators[:_TOP_OPERATORS], start=1):
            row[f"operator {rank}"] = f"{operator.seconds / profile.seconds:.0%} {operator.name[:70]}"
        rows.append(row)
    return pd.DataFrame(rows).fillna(MISSING)


def problems_table(results: Results) -> pd.DataFrame:
    rows = results.variants[results.variants["status"].isin(["skipped", "failed", "dropped"])]
    reasons = [row.reason.removesuffix(row.remedy).strip() for row in rows.itertuples()]
    return rows.assign(reason=reasons)[["scheme", "mode", "status", "reason", "remedy", "log"]]


def problems_finding(results: Results) -> str:
    counts = results.variants["status"].value_counts()
    parts = [f"{counts[status]} {status}" for status in ("skipped", "failed", "dropped") if status in counts]
    return f"Of {counts.sum()} variants, {' and '.join(parts)}" if parts else "No variant was skipped or failed"


def speed_tables(results: Results) -> dict[str, pd.DataFrame]:
    tables = {}
    for workload in results.workloads:
        metrics = ["median_ttft_ms", "median_tpot_ms", "median_e2el_ms"]
        ratios = ["speedup", "compile_speedup"]  # they stand beside the quantity that they compare
        metrics += [*ratios, *_THROUGHPUTS] if workload.rate else ["latency_speedup", *_THROUGHPUTS, *ratios]
        metrics += ["prefix_hit_rate", "slo_attainment", "request_goodput", "offered_rate", "max_request_rate"]
        metrics += ["energy_per_output_token"]
        tables[f"{workload.name}: {workload.describe()}"] = _by_variant(results, _timed(results, workload, metrics))
    return tables


def percentile_tables(results: Results) -> dict[str, pd.DataFrame]:
    tables = {}
    for workload in results.workloads[:12]:  # results.csv has them all
        for kind, label in LATENCIES.items():
            rows = {name: results.pick(workload.name, f"{name}_{kind}_ms") for name in PERCENTILES if name != "median"}
            columns = {name: estimated(found) for name, found in rows.items()}
            tables[f"{workload.name}: percentiles of {label} (ms)"] = _by_variant(results, columns)
    return tables


def bench_table(results: Results) -> pd.DataFrame:
    """Lists what `vllm bench throughput` and `vllm bench latency` print, for each workload and variant."""
    latencies = {"mean_e2el_ms": "mean latency (ms)"}
    latencies |= {f"{name}_e2el_ms": f"{name} (ms)" for name in PERCENTILES if name != "median"}
    tables = []
    for workload in results.workloads:
        columns = {label: estimated(results.pick(workload.name, metric)) for metric, label in latencies.items()}
        tables.append(_by_variant(results, _timed(results, workload, _THROUGHPUTS) | columns))
        tables[-1].insert(2, "workload", workload.name)
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def table_of(runs: dict[str, Results], kind: str) -> Table:
    """Returns a table for a paper. Of several runs, a row names its model and, if need be, its run and machine."""
    kinds = {"overview": overview_table, "bench": bench_table}
    if kind not in kinds:
        raise BadInputError(f"There is no table `{kind}`. {suggest(kind, kinds)}")
    unlike = repeated(name for name, _ in {pair for each in runs.values() for pair in _requests_of(each).items()})
    tables = {
        (Path(each.study.model).name, name, each.machine.describe()): _spelt_out(kinds[kind](each), each, unlike)
        for name, each in runs.items()
    }
    models, _, machines = map(set, zip(*tables, strict=True))
    is_needed = {"model": len(runs) > 1, "run": len(models) < len(runs), "machine": len(machines) > 1}
    joined = pd.concat(tables, names=list(is_needed)).reset_index(list(is_needed)).reset_index(drop=True)
    joined = joined.drop(columns=[name for name in is_needed if not is_needed[name]])
    in_order = sorted(joined, key=lambda name: (name == "accuracy", name.endswith((": KL", ": recovery"))))
    return Table(joined[in_order].mask(joined == MISSING))


def _requests_of(results: Results) -> dict[str, str]:
    """Says how long the requests of each workload are, and those of each task that the reference answers."""
    tasks = [task for task in results.plan.tasks if task.is_requests]
    judged = {task.name: f"up to {task.input_tokens} in, {task.max_gen_tokens} out" for task in tasks}
    return judged | {load.name: load.describe().replace(" tokens", "") for load in results.workloads}


def _spelt_out(table: pd.DataFrame, results: Results, names: list[str]) -> pd.DataFrame:
    """Gives these workloads and tasks their lengths, since another run means other requests by the same name."""
    for short, lengths in _requests_of(results).items():
        whole = f"{short} ({lengths})" if short in names else short
        table = table.rename(columns={name: name.replace(f"{short}:", f"{whole}:", 1) for name in table})
        table = table.replace({"workload": {short: whole}})
    return table


def budget_table(results: Results) -> pd.DataFrame:
    """Lists each scheme's grade with its reason, and what to do next."""
    advice = Advice(results)
    texts = {name: f"{advice.accuracy(name)} {advice.remedy(name)}".strip() for name in advice.judgements}
    return pd.DataFrame({"scheme": name, "accuracy": text.replace("`", "")} for name, text in texts.items())


def behaviour_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Lists what each scheme's generated answers do. The reference's row is its agreement with itself."""
    tables = {}
    for task in results.own_answers(results.reference):
        metrics = [*BEHAVIOURS, "length_ratio", "decode_kl"]
        columns = {METRICS[metric].label: _scored(results, task.task, metric) for metric in metrics}
        limit = next(entry.max_gen_tokens for entry in results.plan.tasks if entry.name == task.entry)
        caption = f"How often an answer to {describe_task(task.task)}, left to run for up to {limit} tokens,…"
        tables[caption] = _by_scheme(results, columns)
    return tables


def score_tables(results: Results) -> dict[str, pd.DataFrame]:
    scores = results.scores.get(results.reference or "") or next(iter(results.scores.values()), None)
    tasks = [task for task in (scores.tasks if scores else []) if not task.own]
    return {_caption(results, task): _score_table(results, task) for task in tasks}


def _caption(results: Results, task: TaskScore) -> str:
    settings = [f"{len(task.items)} {'windows of its documents' if task.in_windows else 'items'}"]
    if len(task.metrics) > 1:
        settings.append(f"judged by {leading_metric(task).name}")
    if task.num_fewshot is not None:
        settings.append(f"{task.num_fewshot}-shot")
    if task.version:
        settings.append(f"version {task.version}")
    if task.chat_template:
        settings.append("chat template")
    if _item_counts(results, task.task, "items"):
        settings.append("with each change against the reference on that row's own items")
    return f"{task.task}: {', '.join(settings)}"


def _score_table(results: Results, task: TaskScore) -> pd.DataFrame:
    scored = {scheme: found for scheme, scores in results.scores.items() if (found := scores.task(task.task))}
    columns = _item_counts(results, task.task, "items")
    for name in (metric.name for metric in task.metrics):
        columns[name] = _scored(results, task.task, name)
        columns[f"{name}: change"] = _scored(results, task.task, f"delta_{name}")
        columns[f"{name}: recovery"] = _scored(results, task.task, f"recovery_{name}")
    metrics = ["flips_to_wrong", "flips_to_right", "kl", "median_kl", "p99_kl", "top1_agreement"]
    metrics += ["thinking_tokens", "thinking_ratio"]
    columns |= {METRICS[metric].label: _scored(results, task.task, metric) for metric in metrics}
    lengths = pd.Series({scheme: found.answer_tokens for scheme, found in scored.items()}, dtype=float)
    return _by_scheme(results, columns | {"mean answer (tokens)": exact(lengths, number)})


def partings_table(results: Results) -> pd.DataFrame:
    """Counts, for each variant, the prompts of its check whose greedy answer is not the reference's."""
    answers = {key: check.continuations for key in results.candidates if (check := results.check(key))}
    theirs = next((answers[key] for key in answers if key.scheme == results.reference), [])
    rows = [
        (*key, f"{sum(one.tokens != other.tokens for one, other in zip(ours, theirs, strict=True))} of {len(ours)}")
        for key, ours in answers.items()
        if theirs and ours and key.scheme != results.reference
    ]
    return pd.DataFrame(rows, columns=["scheme", "mode", "answers that differ"])
