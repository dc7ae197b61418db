from quantstudy.speed.traffic import *  # noqa: F403  MOVED
