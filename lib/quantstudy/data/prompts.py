from quantstudy.data.documents import *  # noqa: F403  MOVED
from quantstudy.data.requests import *  # noqa: F403  MOVED
