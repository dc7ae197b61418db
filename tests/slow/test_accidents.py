"""A study that is frozen in mid-timing, or whose baseline is killed once, reaches an undisturbed one's picks."""

import time

from helpers import studies
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results

FROZEN_SECONDS = 60
SETTINGS = {
    "schemes": ["int8wo"],
    "modes": "eager",
    "workloads": [
        {"name": "latency", "input_tokens": 64, "output_tokens": 16},
        {"name": "load", "input_tokens": 64, "output_tokens": 16, "concurrency": 4},
    ],
    "rounds": 4,
    "precision": None,
    "tasks": [],
}


def disturbed(folder, model, name, step, accident):
    run = folder / name
    with studies.started(studies.write_study(folder, model=model, name=name, **SETTINGS)) as study:
        studies.wait_for(lambda: studies.is_doing(run, step), study)
        time.sleep(0.2)  # into the baseline's first block
        accident(study, run)
        said = study.communicate()[0]
    assert study.returncode == 0, said
    return Results(run)


def picks(results):
    return [(pick.contest.goal, pick.best.scheme) for pick in decide(results, None).picks]


def test_an_accident_changes_no_pick(tmp_path, hub_model, run_study):
    undisturbed = run_study(model=hub_model, **SETTINGS)
    assert picks(undisturbed)

    frozen = disturbed(
        tmp_path, hub_model, "frozen", "timing latency", lambda study, run: studies.freeze(study, FROZEN_SECONDS)
    )
    assert any(outcome.pauses for outcome in frozen.evidence.outcomes)
    assert max(block.seconds for block in frozen.evidence.blocks) < FROZEN_SECONDS
    assert picks(frozen) == picks(undisturbed)

    killed = disturbed(
        tmp_path, hub_model, "killed", "timing load", lambda study, run: studies.engine_of(run, "baseline").kill()
    )
    assert len(killed.deaths(killed.keys[0])) == 1
    assert picks(killed) == picks(undisturbed)
