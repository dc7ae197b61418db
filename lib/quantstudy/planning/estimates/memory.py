from quantstudy.planning.memory import *  # noqa: F403  MOVED
