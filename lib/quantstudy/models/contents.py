from quantstudy.models.checkpoint import *  # noqa: F403  MOVED
