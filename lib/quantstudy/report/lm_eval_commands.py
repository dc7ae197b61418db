from quantstudy.report.deploying import *  # noqa: F403  MOVED
