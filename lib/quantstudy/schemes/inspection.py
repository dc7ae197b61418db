from quantstudy.schemes.quantizer import *  # noqa: F403  MOVED
