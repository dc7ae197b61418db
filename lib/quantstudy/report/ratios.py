"""The page's ratios of speed. Each is over the reference in its fastest mode, as the verdict's are."""

from typing import NamedTuple

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.config.study import MODES
from quantstudy.config.workloads import Workload
from quantstudy.runs.records import VariantKey

_COLUMNS = ["scheme", "mode", "value", "low", "high", "unit", "basis"]


class Speedups(NamedTuple):
    over: VariantKey | None
    rows: pd.DataFrame  # like those of `Results.figures`


def speedups(results: Results, workload: Workload, of_requests: bool = False) -> Speedups:
    """In throughput or, with `of_requests`, in the time of a request."""
    scale = results.scale(workload)
    comparison = scale.request if of_requests else scale.work
    timed = [key for key in results.measured if key in comparison.log_costs]
    references = [key for key in timed if key.scheme == results.reference]
    over = min(references, key=lambda key: (round(comparison.log_costs[key], 9), -MODES.index(key.mode)), default=None)
    rows = []
    for key in timed if over else []:
        if key == over:
            rows.append((*key, 1.0, 1.0, 1.0, "x", "exact"))
        elif over and (ratio := comparison.speedup(key, over)):
            rows.append((*key, *ratio.interval, "x", ratio.basis))
    return Speedups(over, pd.DataFrame(rows, columns=_COLUMNS))
