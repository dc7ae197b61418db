from quantstudy.data.requests import *  # noqa: F403  MOVED
from quantstudy.data.tables import *  # noqa: F403  MOVED
