from quantstudy.config.fields import *  # noqa: F403  MOVED
