from quantstudy.config.loader import *  # noqa: F403  MOVED
