from quantstudy.data.traces import *  # noqa: F403  MOVED
