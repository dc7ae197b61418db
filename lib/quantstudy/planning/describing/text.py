from quantstudy.planning.describing import *  # noqa: F403  MOVED
