from quantstudy.analysis.frames import *  # noqa: F403  MOVED
