from quantstudy.analysis.metrics import *  # noqa: F403  MOVED
from quantstudy.analysis.ratios import *  # noqa: F403  MOVED
