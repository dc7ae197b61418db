from quantstudy.data.builtin import *  # noqa: F403  MOVED
