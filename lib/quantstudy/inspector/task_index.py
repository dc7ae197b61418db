from quantstudy.data.lm_eval_tasks import *  # noqa: F403  MOVED
