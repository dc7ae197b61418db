from quantstudy.schemes.scheme import *  # noqa: F403  MOVED
