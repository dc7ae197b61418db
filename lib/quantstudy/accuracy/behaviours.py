from quantstudy.accuracy.answers import *  # noqa: F403  MOVED
