"""The accuracy steps of measure.ipynb."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from quantstudy.accuracy.mode_check import check_mode, find_damage
from quantstudy.diagnosis.causes import diagnose
from quantstudy.files import digest
from quantstudy.planning.lengths import most_requests
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.done import Done
from quantstudy.runs.records import Failure, VariantKey
from quantstudy.stages.measure import Measurement


def check_modes(measurement: Measurement) -> pd.DataFrame:
    """Compares each server with the first mode of its scheme that was checked."""
    checks = Done.in_run(measurement.run).checks
    rows = {}
    for key, server in measurement.each_server():
        if key in checks:
            measurement.outcomes[key].check = checks[key]
            continue
        measurement.announce("warming", "checking that no mode changes the model")
        first_modes = [other.mode for other in checks if other.scheme == key.scheme and not checks[other].against]
        against = first_modes[0] if first_modes else None
        sketch_folder = measurement.run.sketches / digest([key.scheme, measurement.plan.cache_keys.schemes[key.scheme]])
        with measurement.dropping_on_error(key, "checking"):
            check = check_mode(server.endpoint, sketch_folder, against)
            measurement.outcomes[key].check = check
            kl = np.mean(check.kl) if check.kl else None
            rows[key] = {"against": against, "kl": kl, "decode gap": check.decode_gap}
            if damage := find_damage(check):
                failure = Failure(
                    stage="checking",
                    error=damage,
                    meaning="This server computes wrong results, so it was not measured.",
                    remedy="Serve this scheme in a mode that passes. If none does, check its weights and dtype.",
                    log=str(server.log),
                )
                measurement.fail(key, failure)
            else:
                checks[key] = check
    return measurement.table(rows)


def score(measurement: Measurement) -> pd.DataFrame:
    """Scores each scheme on the items that it lacks, with the first of its servers that can. Returns all its scores."""
    measurement.save()
    while waiting := _unscored(measurement):
        _score_in_order(measurement, waiting)
    rows = [
        (scores.scheme, task.task, metric.name, len(task.items), task.newly_scored, metric.value)
        for scores in measurement.run.scores().values()
        if scores.scheme in measurement.group.schemes
        for task in scores.tasks
        for metric in task.metrics
    ]
    return pd.DataFrame(rows, columns=["scheme", "task", "metric", "items", "newly scored", "value"])


def _unscored(measurement: Measurement) -> dict[VariantKey, list[str]]:
    """The entries of `tasks` that are left, for one live server of each model. The reference comes first."""
    plan = measurement.plan
    done = Done(scores=measurement.run.scores().values())
    waiting: dict[VariantKey, list[str]] = {}
    covered: set[str] = set()
    like_reference = plan.predicting_like(plan.reference) if plan.reference else []
    for key in sorted(measurement.servers, key=lambda key: key.scheme not in like_reference):
        if key.scheme not in covered and (entries := done.unscored(key.scheme, plan)):
            waiting[key] = entries
            covered.update(plan.predicting_like(key.scheme))
    return waiting


def _score_in_order(measurement: Measurement, waiting: dict[VariantKey, list[str]]) -> None:
    """Runs the evaluator over these servers. If it fails, the server that it was asking drops out."""
    plan = measurement.plan
    servers = [
        {"key": key, "entries": entries, "endpoint": asdict(measurement.servers[key].endpoint)}
        for key, entries in waiting.items()
    ]
    job = {
        "run": str(measurement.run.folder),
        "plan": plan.model_dump(mode="json"),
        "servers": servers,
        "concurrency": most_requests(plan.study, bool(plan.machine.gpus)),
    }
    first = next(iter(waiting))
    measurement.announce("scoring", f"scoring {first.scheme} on {waiting[first][0]}", 0)
    log = measurement.run.log(f"score-{measurement.group.number}-from-{first.scheme}-{first.mode}")
    try:
        Child("quantstudy.accuracy.evaluator", job, log).wait()
    except ChildFailedError as error:
        if key := next(iter(_unscored(measurement)), None):
            with measurement.dropping_on_error(key, "scoring"):
                measurement.servers[key].endpoint.call("/health")  # if the server died, its own log has the cause
                measurement.fail(key, diagnose("scoring", log, exit_status=error.status))
