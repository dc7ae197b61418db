from quantstudy.processes.child import *  # noqa: F403  MOVED
