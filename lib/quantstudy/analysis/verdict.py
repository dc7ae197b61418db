from quantstudy.analysis.decision import *  # noqa: F403  MOVED
