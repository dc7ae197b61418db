from quantstudy.accuracy.served_model import *  # noqa: F403  MOVED
