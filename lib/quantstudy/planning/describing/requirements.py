from quantstudy.planning.work import *  # noqa: F403  MOVED
