"""Measuring outside a notebook, for a live server and for the trials of a search. The steps are measure.ipynb's."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from quantstudy.cache import work_folder
from quantstudy.diagnosis import describe_failure
from quantstudy.errors import ExplainedError
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import VariantKey
from quantstudy.speed.turns import order_of_turns
from quantstudy.stages.judge import check_modes, score
from quantstudy.stages.measure import Measurement
from quantstudy.stages.preflight import fetch
from quantstudy.stages.timing import Timing


def measure(measurement: Measurement) -> None:
    """Starts, proves, checks, scores and times a group's servers, and stores all that the run lacked of them."""
    measurement.start_servers()
    measurement.prove()
    check_modes(measurement)
    score(measurement)
    timing = Timing(measurement)
    timing.warm_up()
    for workload in timing.workloads:
        rounds = timing.rounds(workload)
        while not rounds.are_enough():
            for variant in order_of_turns(rounds.variants, rounds.number):
                rounds.time_block(variant)
            rounds.advance()
        rounds.store()
    timing.search_rates()
    timing.profile()
    measurement.finish()


def require_no_failure(measurement: Measurement) -> None:
    for key, outcome in measurement.outcomes.items():
        if outcome.failure:
            raise ExplainedError(describe_failure(key, outcome.failure))


@contextlib.contextmanager
def served_alone(plan: Plan, key: VariantKey) -> Iterator[Measurement]:
    """Starts and verifies one variant's server, which stays up for the length of the block."""
    plan = plan.model_copy(update={"variants": [plan.variant(key)], "groups": [Group(number=1, variants=[key])]})
    fetch(plan)
    folder = work_folder("logs") / f"serve-{os.getpid()}-{os.urandom(3).hex()}"
    measurement = Measurement(Run.create(folder, plan), plan, 1)
    try:
        with contextlib.redirect_stdout(None):
            measurement.start_servers()
            measurement.prove()
        require_no_failure(measurement)
        yield measurement
    finally:
        measurement.finish()
    shutil.rmtree(folder)  # its logs stay if anything went wrong
