from quantstudy.schemes.search import *  # noqa: F403  MOVED
