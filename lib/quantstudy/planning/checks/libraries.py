from quantstudy.planning.library_checks import *  # noqa: F403  MOVED
