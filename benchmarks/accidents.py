"""Does a study that is frozen in mid-timing, or whose baseline is killed once, reach an undisturbed one's picks?"""

import time

from common import MODEL, options
from helpers import studies
from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.report.wording import with_interval

chosen = options(__doc__, model=MODEL, frozen_seconds=60)
workloads = [
    {"name": "latency", "input_tokens": 64, "output_tokens": 16},
    {"name": "load", "input_tokens": 64, "output_tokens": 16, "concurrency": 4},
]
settings = {
    "schemes": ["int8wo"],
    "modes": "eager",
    "workloads": workloads,
    "rounds": 4,
    "precision": None,
    "tasks": [],
}
accidents = {
    "undisturbed": ("timing", lambda study, run: None),
    "frozen": ("timing latency", lambda study, run: studies.freeze(study, chosen.frozen_seconds)),
    "killed": ("timing load", lambda study, run: studies.engine_of(run, "baseline").kill()),
}
for name, (step, accident) in accidents.items():
    run = chosen.folder / name
    with studies.started(studies.write_study(chosen.folder, model=chosen.model, name=name, **settings)) as study:
        studies.wait_for(lambda run=run, step=step: studies.is_doing(run, step), study)
        time.sleep(0.2)  # into the baseline's first block
        accident(study, run)
        (chosen.folder / f"{name}.log").write_text(study.communicate()[0])
    results = Results(run)
    picks = [f"{pick.contest.goal} {pick.best.scheme}" for pick in decide(results, None).picks]
    speedups = map(with_interval, results.figures.query("metric == 'speedup'").itertuples())
    print(f"{name}: exit {study.returncode}; {', '.join(picks)}; speedups {' and '.join(speedups)}", flush=True)
