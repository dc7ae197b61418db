from quantstudy.schemes.torchao import *  # noqa: F403  MOVED
