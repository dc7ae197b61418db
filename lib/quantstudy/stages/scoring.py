"""The accuracy steps of measure.ipynb."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from quantstudy.accuracy.mode_check import check_mode, find_damage
from quantstudy.diagnosis.causes import diagnose
from quantstudy.files import write_atomically
from quantstudy.planning.lengths import most_requests
from quantstudy.planning.scheduler import Done
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.records import Failure, VariantKey
from quantstudy.stages.measure import Measurement


def check_modes(measurement: Measurement) -> pd.DataFrame:
    """Compares each server with the first mode of its scheme that was checked."""
    checks, rows = Done.in_run(measurement.run).checks, {}
    for key, server in measurement.each_server():
        if key in checks:
            measurement.outcomes[key].check = checks[key]
            continue
        measurement.announce("warming", "checking that no mode changes the model")
        first = next((each.mode for each, its in checks.items() if each.scheme == key.scheme and not its.against), None)
        stamp = f"{key.scheme} {measurement.plan.cache_keys.schemes[key.scheme]}"
        with measurement.dropping_on_error(key, "checking"):
            check = measurement.outcomes[key].check = check_mode(
                server.endpoint, measurement.run.sketches, stamp, first
            )
            rows[key] = {
                "against": first,
                "kl": np.mean(check.kl) if check.kl else None,
                "decode gap": check.decode_gap,
            }
            if damage := find_damage(check):
                meaning = "This server computes wrong results, so it was not measured."
                remedy = "Serve this scheme in a mode that passes. If none does, check its weights and dtype."
                log = str(server.log)
                measurement.fail(key, Failure(stage="checking", error=damage, meaning=meaning, remedy=remedy, log=log))
            else:
                checks[key] = check
    return measurement.table(rows)


def score(measurement: Measurement) -> pd.DataFrame:
    """Each scheme answers once, on the first of its servers that can."""
    measurement.save()
    while waiting := _unscored(measurement):
        _score_in_order(measurement, waiting)
    schemes = {key.scheme for key in measurement.group.variants}
    rows = [
        (scores.scheme, task.task, metric.name, len(task.items), metric.value)
        for scores in measurement.run.scores().values()
        if scores.scheme in schemes
        for task in scores.tasks
        for metric in task.metrics
    ]
    return pd.DataFrame(rows, columns=["scheme", "task", "metric", "items", "value"])


def _unscored(measurement: Measurement) -> dict[VariantKey, list[str]]:
    """The first live server of each scheme that lacks some scores, and those entries of `tasks`."""
    plan, firsts = measurement.plan, {key.scheme: key for key in reversed(measurement.servers)}
    done = Done.of([], [scores for scheme in firsts if (scores := measurement.run.scores_of(scheme))])
    keys = [key for key in measurement.servers if key in firsts.values()]
    keys.sort(key=lambda key: key.scheme != plan.reference)
    return {key: entries for key in keys if (entries := done.unscored(plan.scheme(key.scheme), plan.study))}


def _score_in_order(measurement: Measurement, waiting: dict[VariantKey, list[str]]) -> None:
    """Up to the first that fails."""
    plan, run = measurement.plan, measurement.run
    progress = run.folder / "logs" / "scoring.txt"
    write_atomically(progress, "0")
    job = {
        "progress": str(progress),
        "run": str(run.folder),
        "study": plan.study.model_dump(mode="json"),
        "tokenizer": str(plan.model.folder),
        "servers": [_order_for(measurement, key, entries) for key, entries in waiting.items()],
        "context_length": plan.context_length,
        "concurrency": most_requests(plan.study, bool(plan.machine.gpus)),
    }

    def show_progress() -> None:
        for key, entries in list(_unscored(measurement).items())[:1]:
            share = float(progress.read_text() or 0) / sum(map(len, waiting.values()))
            measurement.announce("scoring", f"scoring {key.scheme} on {entries[0]}", share)

    first = next(iter(waiting))
    log = run.log(f"score-{measurement.group.number}-from-{first.scheme}-{first.mode}")
    try:
        Child("quantstudy.accuracy.evaluator", job, log).wait(show_progress)
    except ChildFailedError as error:
        for key in list(_unscored(measurement))[:1]:
            with measurement.dropping_on_error(key, "scoring"):
                measurement.servers[key].endpoint.call("/health")  # if the server died, its own log has the cause
                measurement.fail(key, diagnose("scoring", log, exit_status=error.status))


def _order_for(measurement: Measurement, key: VariantKey, entries: list[str]) -> dict[str, Any]:
    plan, sketching = measurement.plan, None
    if plan.reference and plan.study.divergence_tokens:
        vocabularies = {plan.scheme(name).source.shape.vocabulary for name in (key.scheme, plan.reference)}
        if len(vocabularies) == 1:
            sketching = (plan.cache_keys.schemes[plan.reference], key.scheme == plan.reference)
    endpoint = asdict(measurement.servers[key].endpoint)
    return {"key": key, "entries": entries, "endpoint": endpoint, "sketching": sketching}
