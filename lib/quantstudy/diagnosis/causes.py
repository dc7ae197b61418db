from quantstudy.diagnosis import *  # noqa: F403  MOVED
