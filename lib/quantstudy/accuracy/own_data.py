from quantstudy.accuracy.task_configs import *  # noqa: F403  MOVED
