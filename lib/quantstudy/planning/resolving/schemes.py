from quantstudy.planning.schemes import *  # noqa: F403  MOVED
