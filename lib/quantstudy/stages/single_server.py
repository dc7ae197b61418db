"""One variant's server, outside any run."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from quantstudy.cache import work_folder
from quantstudy.diagnosis.causes import describe_failure
from quantstudy.errors import ExplainedError
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import VariantKey
from quantstudy.stages.measure import Measurement
from quantstudy.stages.preflight import fetch


class NotStartedError(ExplainedError):
    """The server did not start, or is not what its label says."""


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
        failure = measurement.outcomes[key].failure
        if failure:
            raise NotStartedError(describe_failure(key, failure))
        yield measurement
    finally:
        measurement.finish()
    shutil.rmtree(folder)  # its logs stay if anything went wrong


def reference_starts(plan: Plan) -> bool:
    """Whether the reference starts in any mode. On a cluster, which cannot be tried from here, it is assumed to."""
    if plan.study.executor != "local":
        return True
    print(f"Some results lack their reference, so `{plan.reference}` is tried first.", flush=True)
    ready = [variant for variant in plan.variants if variant.scheme == plan.reference and variant.status == "ready"]
    for variant in ready:
        with contextlib.suppress(NotStartedError), served_alone(plan, variant.key):
            return True
    print("It still does not start, so they are kept.", flush=True)
    return False
