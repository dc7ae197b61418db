from quantstudy.planning.entries import *  # noqa: F403  MOVED
