from quantstudy.config.study import *  # noqa: F403  MOVED
