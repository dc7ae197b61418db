from quantstudy.speed.meters import *  # noqa: F403  MOVED
from quantstudy.speed.turns import *  # noqa: F403  MOVED
