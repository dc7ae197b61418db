"""Does `limit: auto` reach a grade with its defaults, and how many tokens does each scheme take?"""

from common import MODEL, options, study
from quantstudy.report.wording import with_interval

chosen = options(__doc__, model=MODEL, schemes="int8wo,int4wo", control=1)
settings = {"model": chosen.model, "schemes": chosen.schemes, "control": bool(chosen.control)}
accuracy_alone = {"modes": "eager", "workloads": [], "fair_baseline": False}
results, seconds = study(chosen.folder, "deciding", **settings, **accuracy_alone)

for scheme, judgement in results.judgements(results.study.accuracy_budget).items():
    tasks = results.scores[scheme].tasks
    tokens = sum(task.tokens for task in tasks)
    print(f"{scheme}: {judgement.grade} after {tokens:,} tokens and {sum(task.seconds for task in tasks):.0f} s")
    for criterion in judgement.criteria:
        print(f"  {criterion.task}: {with_interval(criterion.interval, '%')} on {criterion.items} items")
print(f"The study took {seconds:.0f} s")
