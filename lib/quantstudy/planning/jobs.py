"""A plan's work as jobs that can run side by side, on one machine's GPUs or on a cluster."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from quantstudy.runs.plan import Group, Plan


@dataclass(eq=False)
class Job:
    """Quantizing one scheme or, with groups, measuring a bundle of them on the same devices."""

    schemes: list[str]
    devices: int
    groups: list[Group] = field(default_factory=list)
    after: list["Job"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{'measuring' if self.groups else 'quantizing'} {', '.join(self.schemes)}"


def jobs_for(plan: Plan, has_failed: Callable[[str], bool] = lambda scheme: False) -> list[Job]:
    """A job for each bundle and for each checkpoint that is to be made, in the order in which they should start.

    On one machine a bundle waits for no checkpoint. It begins with the reference, and makes any that is missing.
    """
    shares_cache = plan.study.executor == "local"
    quantizing: dict[Path, Job] = {}
    bundles: list[Job] = []
    for _, members in itertools.groupby(plan.groups, lambda group: group.bundle):
        groups = list(members)
        names = list(dict.fromkeys(key.scheme for group in groups for key in group.variants))
        schemes = list(map(plan.scheme, names))
        needed = [
            quantizing.setdefault(scheme.folder, Job([scheme.name], scheme.devices))
            for scheme in schemes
            if scheme.needs_quantizing and not has_failed(scheme.name)
        ]
        after = ([] if shares_cache else needed) + _bundles_to_wait_for(plan, names, bundles)
        bundles.append(Job(names, max(scheme.devices for scheme in schemes), groups, after))
    slowest_first = sorted(quantizing.values(), key=lambda job: not plan.scheme(job.schemes[0]).calibration)
    return [*bundles, *slowest_first] if shares_cache else [*slowest_first, *bundles]


def deal_out(seconds: dict[Job, float], places: int) -> list[tuple[float, list[Job]]]:
    """When each place would be done, and with which jobs, if each job took the places that are free first."""
    free_at = [0.0] * places
    dealt: list[list[Job]] = [[] for _ in range(places)]
    ends: dict[Job, float] = {}
    for job, own in seconds.items():
        taken = sorted(range(places), key=free_at.__getitem__)[: job.devices]
        ends[job] = own + max([free_at[taken[-1]], *(ends.get(earlier, 0) for earlier in job.after)])
        for place in taken:
            free_at[place] = ends[job]
            dealt[place].append(job)
    return list(zip(free_at, dealt, strict=True))


def _bundles_to_wait_for(plan: Plan, schemes: list[str], earlier: list[Job]) -> list[Job]:
    """The earlier bundles whose scores a bundle of these schemes needs.

    Schemes that predict alike are scored once. Scoring needs the reference's predictions, which come from the bundle
    itself or else from the first.
    """
    alike = {other for name in _own_schemes(plan, schemes) for other in plan.predicting_like(name)}
    awaited = [bundle for bundle in earlier if alike & _own_schemes(plan, bundle.schemes)]
    if plan.reference is not None and plan.reference not in schemes:
        awaited += earlier[:1]
    return awaited


def _own_schemes(plan: Plan, schemes: list[str]) -> set[str]:
    """The schemes that a bundle is there to measure: all but the reference, unless that is alone in it."""
    others = {name for name in schemes if name != plan.reference}
    return others or set(schemes)
