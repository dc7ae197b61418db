"""Runs with known answers, for testing the analysis and the report."""

from unittest import mock

import numpy as np
from helpers.configs import SMOL_135M, plan_for, write_config
from quantstudy.analysis.budget import judge
from quantstudy.analysis.looks import GrowingTask, next_step
from quantstudy.analysis.ratios import Comparison, is_precise
from quantstudy.config.loader import check_study
from quantstudy.runs.folder import Run, release
from quantstudy.runs.records import (
    Block,
    Check,
    Continuation,
    Divergence,
    Effort,
    Failure,
    Layer,
    Metric,
    Outcome,
    Proof,
    Scores,
    ScoringEnd,
    TaskScore,
    TimedRounds,
)
from quantstudy.stages import start

FAILURE = Failure(stage="starting", error="OSError: no", meaning="It broke.", remedy="Mend it.", log="/a/b/serve.log")
ROUNDS = 6
ENTRY = "builtin_perplexity"
JUDGED = {"tasks": [ENTRY], "accuracy_budget": {"recovery": 99}}
WORKLOADS = [{"name": "latency"}, {"name": "throughput", "concurrency": 8}]


def block(scheme, mode, seconds, round, group=1, workload="latency", requests=1, **more):
    fields = {
        "scheme": scheme,
        "mode": mode,
        "workload": workload,
        "group": group,
        "round": round,
        "machine": "machine",
        "start": f"{scheme}-{mode}",
        "began": 0,
        "seconds": seconds,
        "input_tokens": 30,
        "output_tokens": 11,
        "ttft_ms": [200 * seconds] * requests,
        "e2el_ms": [1000 * seconds] * requests,
        "client_cpu_share": 0,
        "preemptions": 0,
    }
    return Block(**fields | more)


def wobble(scheme, round):
    return 1 + 0.05 * ((round + len(scheme)) % 3 - 1)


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
    said = Continuation(prompt="Say", tokens=[" my", " name", f" {scheme}"])
    check = Check(against=None, decode_gap=0, continuations=[said])
    return Outcome(scheme=scheme, mode=mode, start="start", startup_seconds=1, proof=proof, check=check)


def scores(scheme, loss, items=200):
    """A perplexity that is `loss` nats a word above the baseline's."""
    words = np.full(items, 50.0)
    extra = loss * np.random.default_rng(len(scheme)).normal(1, 0.5, items)
    logprobs = -words * (np.random.default_rng(0).normal(3, 0.5, items) + extra)
    metric = Metric(
        name="word_perplexity",
        value=np.exp(-logprobs.sum() / words.sum()),
        stderr=None,
        higher_is_better=False,
        aggregation="perplexity",
        numerators=logprobs,
        denominators=words,
    )
    spread = (loss, loss / 2, loss * 2)
    names = [str(item) for item in range(items)]
    totals = {"tokens": words, "kl": abs(extra) * 50, "top1_agreements": words - 1}
    divergence = Divergence(items=names, median=spread, p99=spread, **totals)
    task = TaskScore(
        task="text",
        entry=ENTRY,
        items=names,
        metrics=[metric],
        num_fewshot=0,
        chat_template=False,
        divergence=divergence if loss else None,
    )
    return Scores(scheme=scheme, mode="eager", context_length=512, add_bos=False, tasks=[task])


def store_scores(run, record, has_ended=True, is_paired=True):
    """Stores a scheme's scores and, as the judge does, that they are all that the study wanted."""
    plan = run.plan
    budget = plan.study.accuracy_budget
    place = {"group": plan.groups[0].number if plan.groups else 0, "is_paired": is_paired}
    run.add(record.model_copy(update=place))
    limits = {plan.cache_keys.tasks[task.name]: plan.limit_of(task) for task in plan.tasks}
    goal = {"recovery": budget and budget.recovery, "kl": budget and budget.kl, "seconds": plan.study.accuracy_seconds}
    if has_ended:
        run.add(ScoringEnd(scheme=record.scheme, limits=limits, **goal, **place))


def group_records(plan, group, outcomes, blocks, is_paired=True):
    """The records of a group that has finished."""
    place = {"group": group.number, "repeat": group.repeat}
    terms = {"effort": Effort.of(plan.study), "rivalry": plan.rivalry, "scheme_keys": plan.cache_keys.schemes}
    for workload in dict.fromkeys(each.workload for each in blocks):
        served = [each for each in blocks if each.workload == workload]
        yield TimedRounds(workload=workload, blocks=served, stopped_by="time", is_paired=is_paired, **terms, **place)
    for each in outcomes:
        yield each.model_copy(update=place | {"is_finished": True})


def store_group(run, group, outcomes, blocks):
    for record in group_records(run.plan, group, outcomes, blocks):
        run.add(record)


def losing_reference(group, stage):
    """An `edit` by which the reference fails in one group."""

    def edit(record):
        if record.group == group and isinstance(record, TimedRounds):
            record.blocks = [each for each in record.blocks if each.scheme != "baseline"]
            record.is_paired = False
        elif record.group == group and record.scheme == "baseline":
            record.failure = FAILURE.model_copy(update={"stage": stage})

    return edit


def empty_run(folder, gpus=None, **parameters):
    own = {"workloads": WORKLOADS[:1], "rounds": ROUNDS, "limit": 200, "output_dir": str(folder), "name": "run"}
    own |= JUDGED
    model = folder / "model"
    plan = plan_for(str(model) if model.exists() else write_config(model, SMOL_135M), gpus, **own | parameters)
    return Run.create(plan.folder, plan), plan


def reopened(plan):
    """Opens the plan's run as a study does, but for fetching its model."""
    with mock.patch.object(start, "fetch"):
        run, _ = start.start_run(plan)
    release(run.folder)
    return run


def timed_run(folder, seconds, gpus=None, losses=None, failed=(), drift=lambda group: 1, edit=None, **parameters):
    """`seconds` gives the time of a block for a scheme, a mode and a round, and `drift` a factor for its group.

    `edit` may change each record of a group before it is stored, and drops it by returning False.
    """
    run, plan = empty_run(folder, gpus, **parameters)
    is_paired = plan.reference not in failed
    for group in plan.groups:
        graphs = {
            key: "FULL_DECODE_ONLY" if plan.machine.gpus and key.mode != "eager" else "NONE" for key in group.variants
        }
        outcomes = [
            Outcome(**key._asdict(), failure=FAILURE) if key.scheme in failed else outcome(*key, graphs[key])
            for key in group.variants
        ]
        blocks = [
            block(
                *key,
                seconds(*key, round) * drift(group.number),
                round,
                group.number,
                each.name,
                each.concurrency,
                repeat=group.repeat,
            )
            for each in plan.workloads
            for key in group.variants
            for round in range(ROUNDS)
            if key.scheme not in failed
        ]
        for record in group_records(plan, group, outcomes, blocks, is_paired):
            if not edit or edit(record) is not False:
                run.add(record)
    for scheme in plan.ready_schemes if losses is not None else []:
        if scheme.name not in failed and scheme.name == plan.predicting_like(scheme.name)[0]:
            store_scores(run, scores(scheme.name, losses.get(scheme.name, 0)), is_paired=is_paired)
    if losses is not None and is_paired:
        run.sketch_folder(plan, ENTRY).mkdir(parents=True, exist_ok=True)
    return run


def simulate_early_stopping(noise, trials, most_rounds=60):
    """Two variants on a machine that drifts and has bursts. Gives the intervals' coverage and the mean rounds."""
    generator, outcomes = np.random.default_rng(1), []
    for _ in range(trials):
        blocks, drift = [], 0
        for round in range(most_rounds):
            drift += generator.normal(0, 0.05)
            for scheme, seconds in {"a": 1, "b": 1.5}.items():
                drift += generator.normal(0, 0.01)
                burst = generator.exponential(0.5) * (generator.random() < 0.05)
                blocks.append(
                    block(scheme, "eager", seconds * np.exp(drift + burst + generator.normal(0, noise)), round)
                )
            if is_precise(blocks, "b", 0.03):
                break
        _, low, high = Comparison(blocks).speedup(("a", "eager"), ("b", "eager")).interval
        outcomes.append((low <= 1.5 <= high, round + 1))
    return np.mean(outcomes, axis=0)


def simulate_auto(loss, generator, items=4000, spread=0.03, in_steps=True):
    """Takes one scheme through `limit: auto` on a perplexity task. Gives its grade and the items that it used.

    `loss` is its true one in nats a word. Passages differ in length, and their losses are skewed, as real ones are.
    Without `in_steps` it is judged once, on all the items.
    """
    words = generator.integers(20, 120, items).astype(float)
    theirs = -words * generator.normal(3, 0.5, items)
    noise = (generator.gamma(4, 1, items) - 4) / 2
    ours = theirs - words * (loss + spread * noise * np.sqrt(70 / words))
    task, study = GrowingTask("text", [items], "perplexity"), check_study({"model": "any"})

    def first(count, logprobs):
        metric = {"name": "word_perplexity", "value": 1, "stderr": None, "higher_is_better": False}
        metric |= {"aggregation": "perplexity", "numerators": logprobs[:count], "denominators": words[:count]}
        return record_of([task_score("text", Metric.model_construct(**metric), looks)] if count else [])

    looks, count = (len(task.limits), 0) if in_steps else (1, items)
    while step := next_step([task], first(count, ours), first(count, theirs), study, reference_is_up=True):
        count = step.limit
    return judge(first(count, ours), first(count, theirs), study.accuracy_budget, is_finished=True).grade, count


def task_score(name, metric, looks=1, seconds=0):
    items = [str(item) for item in range(len(metric.numerators))]
    settings = {"num_fewshot": 0, "chat_template": False, "looks": looks, "seconds": seconds}
    return TaskScore(task=name, entry=ENTRY, items=items, metrics=[metric], **settings)


def record_of(tasks):
    return Scores(scheme="any", mode="eager", context_length=512, add_bos=False, tasks=tasks)


def right_or_wrong(answers):
    fields = {"name": "acc", "stderr": None, "higher_is_better": True, "aggregation": "mean"}
    return Metric(**fields, value=np.mean(answers), numerators=answers, denominators=[1] * len(answers))
