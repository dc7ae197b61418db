from quantstudy.serving.launcher import *  # noqa: F403  MOVED
