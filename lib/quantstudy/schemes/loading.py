from quantstudy.schemes.library import *  # noqa: F403  MOVED
