from quantstudy.report.joint import *  # noqa: F403  MOVED
