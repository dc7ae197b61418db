"""Is a trace sent on time? With shared prefixes, are the hits right, and is TTFT that of `vllm bench serve`?"""

import numpy as np
from bench_serve import bench_serve
from common import MODEL, options
from helpers.scripted_server import Script, as_server, serve
from quantstudy.analysis.intervals import Estimate
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.report.wording import with_interval
from quantstudy.runs.plan import Plan
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer
from quantstudy.stages.whole_group import served_alone


def plan_of(workload: dict) -> Plan:
    settings = {"schemes": chosen.schemes, "modes": "eager", "tasks": [], "fair_baseline": False}
    return make_plan(check_study({"model": chosen.model, "workloads": [workload]} | settings))


def replay_a_trace() -> None:
    generator = np.random.default_rng(0)
    times = np.cumsum(generator.exponential(0.05, 200))
    lengths = list(zip(range(100, 300), generator.integers(2, 50, 200).tolist(), strict=True))
    rows = [f"{time},{tokens_in},{tokens_out}" for time, (tokens_in, tokens_out) in zip(times, lengths, strict=True)]
    (chosen.folder / "trace.csv").write_text("\n".join(["seconds,input_tokens,output_tokens", *rows]))
    plan = plan_of({"name": "trace", "trace": str(chosen.folder / "trace.csv"), "requests": 200})
    script = Script(first_seconds=0.1, next_seconds=0.02)
    with serve(script) as endpoint:
        server = as_server(endpoint)
        BlockTimer(Traffic(plan, plan.model), 1).time_block(server, plan.workloads[0], 0)
    received = sorted(script.requests, key=lambda body: len(body["prompt"]))
    is_exact = [(len(body["prompt"]), body["max_tokens"]) for body in received] == lengths
    spread = np.ptp([body["arrived"] for body in received] - times)
    print(f"The trace's lengths are {'exact' if is_exact else 'WRONG'}, and its times within {1000 * spread:.1f} ms")


def share_prefixes() -> None:
    plan = plan_of({"name": "rag", "input_tokens": 512, "prefix_tokens": 384, "output_tokens": 2, "requests": 5})
    timer = BlockTimer(Traffic(plan, plan.model), 1)
    for variant in plan.variants:
        with served_alone(plan, variant.key) as measurement:
            server = measurement.servers[variant.key]
            timer.warm_up(server.endpoint, plan.workloads)
            blocks = []
            ratios = []
            for round in range(chosen.rounds):
                blocks.append(timer.time_block(server, plan.workloads[0], round))
                theirs = bench_serve(server.endpoint, chosen.model, (128, 2), 1, 6, seed=round, prefix=384)
                # Its first request fills the cache, as our untimed one does.
                ratios.append(np.log(np.median(blocks[-1].ttft_ms) / (1000 * np.median(theirs["ttfts"][1:]))))
        hits = sum(block.cached_tokens for block in blocks) / sum(block.prompt_tokens for block in blocks)
        ratio = with_interval(Estimate.of_mean(ratios).interval().map(np.exp), "x")
        print(f"{variant.scheme}: {hits:.1%} of the prompts were cached; TTFT is {ratio} that of vllm bench serve")


chosen = options(__doc__, model=MODEL, schemes="int4wo", rounds=5)
replay_a_trace()
share_prefixes()
