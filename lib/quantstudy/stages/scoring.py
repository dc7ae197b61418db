"""The accuracy steps of measure.ipynb."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd

from quantstudy.accuracy.job import ScoringJob
from quantstudy.accuracy.mode_check import check_mode, find_damage
from quantstudy.diagnosis.causes import diagnose
from quantstudy.files import digest
from quantstudy.planning.estimates.lengths import scoring_concurrency
from quantstudy.processes.child import ChildFailedError
from quantstudy.runs.done import Done
from quantstudy.runs.records import Check, Failure, VariantKey
from quantstudy.serving.pausing import paused, resume
from quantstudy.stages.measure import Measurement
from quantstudy.stages.own_answers import judge_on_own_answers
from quantstudy.stages.scoring_order import has_to_go_ahead, reference_server, unscored_servers


def check_modes(measurement: Measurement) -> pd.DataFrame:
    """Compares each server with the first mode of its scheme that was checked."""
    checks = Done.in_run(measurement.run).checks
    rows = {}

    def check_of(sketch_folder: Path, against: str | None, key: VariantKey) -> Check:
        return check_mode(measurement.servers[key].endpoint, sketch_folder, against)

    for key in list(measurement.servers):
        if key in checks:
            measurement.outcomes[key].check = checks[key]
            continue
        measurement.announce("checking", "checking that no mode changes the model")
        first_modes = [other.mode for other in checks if other.scheme == key.scheme and not checks[other].against]
        against = first_modes[0] if first_modes else None
        sketch_folder = measurement.run.sketches / digest([key.scheme, measurement.plan.cache_keys.schemes[key.scheme]])
        if check := measurement.attempt(key, "checking", functools.partial(check_of, sketch_folder, against)):
            measurement.outcomes[key].check = check
            kl = np.mean(check.kl) if check.kl else None
            rows[key] = {"against": against, "kl": kl, "decode gap": check.decode_gap}
            if damage := find_damage(check):
                failure = Failure(
                    stage="checking",
                    error=damage,
                    meaning="This server computes wrong results, so it was not measured.",
                    remedy="Serve this scheme in a mode that passes. If none does, check its weights and dtype.",
                    log=str(measurement.servers[key].log),
                )
                measurement.fail(key, failure)
            else:
                checks[key] = check
    return measurement.table(rows)


def score(measurement: Measurement) -> pd.DataFrame:
    """Scores each scheme on the items that it lacks, with the first of its servers that can. Returns all its scores."""
    measurement.save()
    judge_on_own_answers(measurement)
    was_killed = False
    while waiting := unscored_servers(measurement):
        error = _score_in_order(measurement, waiting)
        if not error:
            break
        if error.status < 0 and not was_killed:  # the evaluator itself, which no server is to blame for
            was_killed = True
        else:
            failure = diagnose("scoring", error.log, exit_status=error.status)
            _recover(measurement, failure.as_told_of(measurement.plan.study))
    rows = [
        (scores.scheme, task.task, metric.name, len(task.items), task.newly_scored, metric.value)
        for scores in measurement.run.scores().values()
        if scores.scheme in measurement.group.schemes
        for task in scores.tasks
        for metric in task.metrics
    ]
    return pd.DataFrame(rows, columns=["scheme", "task", "metric", "items", "newly scored", "value"])


def _score_in_order(measurement: Measurement, waiting: list[VariantKey]) -> ChildFailedError | None:
    """Runs the evaluator over these servers, and returns its failure, if any."""
    plan = measurement.plan
    servers = measurement.servers
    reference = reference_server(measurement)
    job = ScoringJob(
        run=measurement.run.folder,
        plan=plan,
        servers=[servers[key] for key in waiting],
        reference=servers[reference] if reference else None,
        goes_ahead=has_to_go_ahead(measurement, Done(scores=measurement.run.scores().values())),
        concurrency=scoring_concurrency(plan.study, plan.machine),
    )
    measurement.announce("scoring", "loading the tasks", 0)
    try:
        with paused(server.pid for key, server in servers.items() if key not in waiting and key != reference):
            evaluator = measurement.take_evaluator()
            evaluator.give(job.model_dump(mode="json"))
            evaluator.wait()
    except ChildFailedError as error:
        return error
    finally:
        resume(server.pid for server in servers.values())  # a killed evaluator leaves some paused
    return None


def _recover(measurement: Measurement, failure: Failure) -> None:
    """Sees to a server that has died, whose own log has the cause, or else fails the one that was being scored."""
    asked = unscored_servers(measurement)[:1]
    for key in dict.fromkeys([reference_server(measurement), *asked]):
        if key and not measurement.servers[key].endpoint.is_healthy():
            measurement.recover(key, "scoring", failure.error)
            return
    for key in asked:
        measurement.fail(key, failure)
