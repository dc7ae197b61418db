from quantstudy.data.calibration import *  # noqa: F403  MOVED
