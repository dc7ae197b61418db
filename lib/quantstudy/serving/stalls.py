from quantstudy.serving.server import *  # noqa: F403  MOVED
