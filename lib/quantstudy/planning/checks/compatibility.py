from quantstudy.planning.compatibility import *  # noqa: F403  MOVED
