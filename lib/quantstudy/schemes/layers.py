from quantstudy.models.shape import *  # noqa: F403  MOVED
