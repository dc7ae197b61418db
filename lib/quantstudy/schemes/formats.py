from quantstudy.schemes.recipes import *  # noqa: F403  MOVED
