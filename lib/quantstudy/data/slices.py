from quantstudy.data.requests import *  # noqa: F403  MOVED
