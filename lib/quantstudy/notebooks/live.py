from quantstudy.notebooks.progress import *  # noqa: F403  MOVED
