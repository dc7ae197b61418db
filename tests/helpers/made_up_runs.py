"""Runs with known answers, for testing the analysis and the report."""

from helpers.configs import SMOL_135M, plan_for, write_config
from quantstudy.runs.folder import Run, release
from quantstudy.runs.provenance import provenance
from quantstudy.runs.records import Block, GroupResult, Layer, Outcome, Proof


def block(scheme, mode, seconds, round, group=1):
    return Block(
        scheme=scheme,
        mode=mode,
        workload="latency",
        group=group,
        round=round,
        machine="machine",
        start=f"{scheme}-{mode}",
        began=0,
        seconds=seconds,
        input_tokens=30,
        output_tokens=11,
        ttft_ms=[200 * seconds],
        e2el_ms=[1000 * seconds],
        client_cpu_share=0,
        preemptions=0,
    )


def outcome(scheme, mode, cudagraph_mode="NONE"):
    proof = Proof(
        layers=[Layer(name="o_proj", is_experts=False, parameters=5, quantized=scheme != "baseline", kernel="kernel")],
        parameters=10,
        weight_bytes=2_000_000 if scheme == "baseline" else 1_000_000,
        compiled=mode == "compiled",
        cudagraph_mode=cudagraph_mode,
        graphs_captured=0,
        dtype="bfloat16",
        kv_cache_dtype="auto",
        kv_cache_tokens=1000,
    )
    return Outcome(scheme=scheme, mode=mode, start="start", startup_seconds=1, proof=proof)


def empty_run(folder, gpus=None, **parameters):
    plan = plan_for(write_config(folder / "model", SMOL_135M), gpus, workloads=[{"name": "latency"}], **parameters)
    run = Run.create(folder / "run", plan.model_dump(mode="json"), provenance())
    release(run.folder)
    return run, plan


def timed_run(folder, seconds, gpus=None, **parameters):
    """`seconds` gives the time of a block for a scheme, a mode and a round."""
    run, plan = empty_run(folder, gpus, **parameters)
    for group in plan.groups:
        graphs = {key: "FULL_DECODE_ONLY" if gpus and key.mode != "eager" else "NONE" for key in group.variants}
        outcomes = [outcome(*key, graphs[key]) for key in group.variants]
        blocks = [
            block(*key, seconds(*key, round), round, group.number) for key in group.variants for round in range(6)
        ]
        run.save(GroupResult(number=group.number, outcomes=outcomes, blocks=blocks))
    return run
