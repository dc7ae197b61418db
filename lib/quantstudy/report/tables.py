"""The report's tables of speed, resources and what ran. One that has no data is empty."""

import pandas as pd

from quantstudy.analysis.frames import MODE_CHECK, Results
from quantstudy.analysis.goals import lightest
from quantstudy.config.workloads import Workload
from quantstudy.report.cells import MISSING, estimated, exact, side_by_side
from quantstudy.report.evidence import name_grade
from quantstudy.report.ratios import speedups
from quantstudy.report.wording import number
from quantstudy.units import format_bytes

_TOP_OPERATORS = 4


def _by_variant(results: Results) -> pd.DataFrame:
    return results.variants.set_index(["scheme", "mode"])


def _of(results: Results, workload: Workload | None, metrics: dict[str, str]) -> dict[str, pd.Series]:
    if not workload:
        return {}
    return {label: estimated(_with_reference(results, workload, metric)) for metric, label in metrics.items()}


def _with_reference(results: Results, workload: Workload, metric: str) -> pd.DataFrame:
    """A metric's rows. Among speedups over the reference, the reference itself has exactly 1."""
    rows = results.pick(workload.name, metric)
    if rows.empty or metric not in results.scale(workload).speedups:
        return rows
    own = results.pick(workload.name, "median_e2el_ms").query("scheme == @results.reference")
    return pd.concat([own.assign(value=1.0, low=1.0, high=1.0, unit="x", basis="exact"), rows])


def _table(results: Results, columns: dict[str, pd.Series]) -> pd.DataFrame:
    return side_by_side(columns, _by_variant(results).index)


def latency_speedup(results: Results, workload: Workload) -> str:
    """The metric that compares the time of a request. Under load, `speedup` compares throughput instead."""
    return "latency_speedup" if "latency_speedup" in results.scale(workload).speedups else "speedup"


def overview_table(results: Results) -> pd.DataFrame:
    variants = _by_variant(results)
    light = lightest(results)
    heavy = results.heaviest
    columns = {}
    if len(results.measured) != len(variants):
        columns["status"] = variants["status"]
    columns["weights"] = exact(variants["weight_bytes"], format_bytes)
    if light:
        columns |= _of(results, light, {"median_e2el_ms": f"{light.name}: ms/request"})
        columns[f"{light.name}: speedup"] = estimated(speedups(results, light, of_requests=True).rows)
    if heavy and (heavy != light or heavy.concurrency > 1):
        label = f"{heavy.name}: throughput speedup" if heavy == light else f"{heavy.name}: speedup"
        columns |= _of(results, heavy, {"output_throughput": f"{heavy.name}: tokens/s"})
        columns[label] = estimated(speedups(results, heavy).rows)
    for workload in results.workloads:
        columns |= _capacity_columns(results, workload)
    for task in results.own_answers(results.reference):
        columns[f"{task.task}: KL"] = estimated(results.pick(task.task, "kl"), by_mode=False)
    for task, metric in results.leading_metrics()[:3]:
        columns[f"{task.task}: recovery"] = estimated(results.pick(task.task, f"recovery_{metric.name}"), by_mode=False)
    judgements = results.judgements(results.study.accuracy_budget)
    columns["accuracy"] = pd.Series({name: name_grade(own.grade) for name, own in judgements.items()}, dtype=object)
    table = _table(results, columns)
    if "status" in table:  # a scheme's accuracy says nothing of a mode that did not run
        table.loc[table["status"].isin(["skipped", "failed"]), table.columns[3:]] = MISSING
    return table


def _capacity_columns(results: Results, workload: Workload) -> dict[str, pd.Series]:
    labels = {"confirmed_rate": "confirmed requests/s", "replicas": "replicas", "cost_per_hour": "cost an hour"}
    labels["acceptance_rate"] = "drafts accepted"
    return _of(results, workload, {metric: f"{workload.name}: {label}" for metric, label in labels.items()})


def proof_table(results: Results) -> pd.DataFrame:
    variants = _by_variant(results).dropna(subset="linear_layers")
    layers = variants["quantized_layers"].astype(str) + " of " + variants["linear_layers"].astype(str)
    columns = {
        "quantized layers": layers,
        "of parameters": exact(variants["quantized_share"], "{:.0%}".format),
        "compiled": variants["compiled"].map({True: "yes", False: "no"}),
        "CUDA graphs": variants["cudagraph_mode"].where(variants["cudagraph_mode"] != "NONE"),
        "KL from its first mode": estimated(results.pick(MODE_CHECK, "mode_kl")),
    }
    return _table(results, columns)


def compile_table(results: Results) -> pd.DataFrame:
    variants = _by_variant(results).query("compiled.fillna(False)")
    columns = {
        "start-up (s)": exact(variants["startup_seconds"], number),
        "compiling (s)": exact(variants["compile_seconds"], number),
    }
    for workload in (lightest(results), results.heaviest):
        if workload:
            label = f"{workload.name}: pays back after (output tokens)"
            columns |= _of(results, workload, {"compile_payback_tokens": label})
    return _table(results, columns)


def resources_table(results: Results) -> pd.DataFrame:
    variants = _by_variant(results)
    peak = {"peak memory": variants["peak_bytes"]}
    if results.machine.gpus and variants["kv_cache_bytes"].notna().any():  # the cache fills whatever is left
        peak = {"peak memory, less the KV cache": variants["peak_bytes"] - variants["kv_cache_bytes"]}
    columns = {
        "weights": exact(variants["weight_bytes"], format_bytes),
        "bits per weight": exact(variants["bits_per_weight"], number),
        "KV cache (tokens)": exact(variants["kv_cache_tokens"], "{:,.0f}".format),
        **{label: exact(sizes, format_bytes) for label, sizes in peak.items()},
        "quantizing (s)": exact(variants["quantize_seconds"], number),
        "start-up (s)": exact(variants["startup_seconds"], number),
    }
    metrics = {
        "energy_per_output_token": "J per output token",
        "cost_per_million_output_tokens": "cost of 1M output tokens",
    }
    return _table(results, columns | _of(results, results.heaviest or lightest(results), metrics))


def causes_table(results: Results) -> pd.DataFrame:
    alone = next((workload for workload in results.workloads if workload.is_single_user), None)
    metrics = {
        "prefill_throughput": "prefill tokens/s",
        "decode_throughput": "decode tokens/s",
        "decode_bandwidth": "decode GB/s",
        "bandwidth_utilization": "of the memory's",
    }
    return _table(results, _of(results, alone, metrics))


def explanations_table(results: Results) -> pd.DataFrame:
    """Each variant's kernel, and how its speedup divides into reading the prompt and decoding."""
    workload = lightest(results)
    metrics = {"prefill_speedup": "reading the prompt", "decode_speedup": "decoding"}
    ratios = _of(results, workload, {latency_speedup(results, workload): "in its mode"} | metrics) if workload else {}
    return _table(results, {"kernel": _by_variant(results)["kernel"]} | ratios) if ratios else pd.DataFrame()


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
    reasons = [
        reason.removesuffix(remedy).strip() for reason, remedy in zip(rows["reason"], rows["remedy"], strict=True)
    ]
    columns = ["scheme", "mode", "status", "reason", "remedy"]
    if any(rows["log"]):
        columns.append("log")
    return rows.assign(reason=reasons)[columns]


def speed_table(results: Results, workload: Workload) -> pd.DataFrame:
    metrics = {
        "median_ttft_ms": "median TTFT (ms)",
        "median_tpot_ms": "median TPOT (ms)",
        "median_e2el_ms": "median end to end (ms)",
    }
    throughputs = {
        "request_throughput": "requests/s",
        "total_token_throughput": "total tokens/s",
        "output_throughput": "output tokens/s",
    }
    ratios = {"speedup": "speedup in its mode", "compile_speedup": "from compiling"}
    # A speedup stands beside the quantity that it compares.
    if workload.rate:
        metrics |= ratios | throughputs
    else:
        metrics |= {"latency_speedup": "end-to-end speedup in its mode"} | throughputs | ratios
    metrics |= {
        "prefix_hit_rate": "prefix cache hits",
        "slo_attainment": "within the SLO",
        "request_goodput": "goodput (requests/s)",
        "offered_rate": "offered (requests/s)",
        "max_request_rate": "estimated highest rate",
        "energy_per_output_token": "J per output token",
    }
    return _table(results, _of(results, workload, metrics))


def bench_table(results: Results) -> pd.DataFrame:
    """What `vllm bench throughput` and `vllm bench latency` print, with a row for each workload and variant."""
    metrics = {
        "request_throughput": "requests/s",
        "total_token_throughput": "total tokens/s",
        "output_throughput": "output tokens/s",
        "mean_e2el_ms": "mean latency (ms)",
    }
    metrics |= {f"p{share}_e2el_ms": f"p{share} (ms)" for share in (10, 25, 50, 75, 90, 99)}
    tables = [_table(results, _of(results, workload, metrics)) for workload in results.workloads]
    for table, workload in zip(tables, results.workloads, strict=True):
        table.insert(2, "workload", workload.name)
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def percentile_tables(results: Results) -> dict[str, pd.DataFrame]:
    names = ["p10", "p25", "p50", "p75", "p90", "p99"]
    tables = {}
    for workload in results.workloads[:12]:  # results.csv has them all
        for kind, label in [("ttft", "TTFT"), ("tpot", "TPOT"), ("e2el", "end-to-end latency")]:
            columns = _of(results, workload, {f"{name}_{kind}_ms": name for name in names})
            tables[f"{workload.name}: percentiles of {label} (ms)"] = _table(results, columns)
    return tables


def speed_tables(results: Results) -> dict[str, pd.DataFrame]:
    endings = {
        "precision": "reached its precision",
        "time": "ran out of time",
        "rounds": "ended after the rounds that were asked for",
        "decided": "left no rival in question",
    }
    tables = {}
    for workload in results.workloads:
        stops = dict.fromkeys(
            endings[timing.stopped_by] for timing in results.evidence.timings if timing.workload == workload.name
        )
        caption = f"{workload.name}: {workload.describe()}; timing {' or '.join(stops) or 'ended'}"
        tables[caption] = speed_table(results, workload)
    return tables
