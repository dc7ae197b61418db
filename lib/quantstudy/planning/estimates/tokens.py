from quantstudy.planning.scoping import *  # noqa: F403  MOVED
