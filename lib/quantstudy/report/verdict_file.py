from quantstudy.report.summary import *  # noqa: F403  MOVED
