"""lm-eval's own files in a run: for each scheme, one file of results and one of samples for each task."""

import contextlib
import json
import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

from quantstudy.files import write_atomically
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.versions import installed_version

_BY_TASK = {
    *("results", "groups", "group_subtasks", "configs", "versions"),
    *("n-shot", "higher_is_better", "n-samples", "task_hashes"),
}


def log_results(run: Run, plan: Plan, scheme: str, results: dict[str, Any], chat_template: str | None) -> None:
    """Adds one pass of one task. lm-eval's tools join the files by their date, so all get the new one."""
    from lm_eval.loggers import EvaluationTracker

    folder = run.lm_eval(scheme)
    samples = results.pop("samples")
    earlier = _stored(folder)
    _remove_samples(folder, list(samples))
    model_args = {"pretrained": plan.model.source, "scheme": scheme, "max_length": plan.context_length}
    results |= {
        "config": {"model": "quantstudy", "model_args": model_args, "random_seed": plan.study.seed},
        "lm_eval_version": installed_version("lm-eval"),
    }
    results |= {section: earlier.get(section, {}) | results.get(section, {}) for section in _BY_TASK}
    stale = list(folder.glob("results_*.json"))
    tracker = EvaluationTracker(output_path=str(folder / "results.json"))
    tracker.general_config_tracker.log_experiment_args(
        "quantstudy", model_args, None, chat_template, bool(chat_template)
    )
    tracker.save_results_aggregated(results, samples)
    for path in folder.glob("samples_*.jsonl"):
        path.rename(path.with_name(f"{path.stem.rpartition('_')[0]}_{tracker.date_id}.jsonl"))
    for task, own in samples.items():
        tracker.save_results_samples(task, own)
    for path in stale:
        path.unlink()
    _rewrite(folder, _stored(folder) | {"task_hashes": earlier.get("task_hashes", {}) | results["task_hashes"]})


def keep_only(run: Run, scheme: str, tasks: Container[str]) -> None:
    """Removes the files of scores that no longer hold."""
    folder = run.lm_eval(scheme)
    stored = _stored(folder)
    stale = [task for task in stored.get("results", {}) if task not in tasks]
    if len(stale) == len(stored.get("results", {})):
        shutil.rmtree(folder, ignore_errors=True)
    elif stale:
        _remove_samples(folder, stale)
        for section in stored.keys() & _BY_TASK:
            stored[section] = {task: value for task, value in stored[section].items() if task not in stale}
        _rewrite(folder, stored)


def _stored(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # there is none, or it was cut off
        return json.loads(max(folder.glob("results_*.json")).read_bytes())
    return {}


def _rewrite(folder: Path, results: dict[str, Any]) -> None:
    write_atomically(max(folder.glob("results_*.json")), json.dumps(results, indent=2, ensure_ascii=False))


def _remove_samples(folder: Path, tasks: list[str]) -> None:
    for path in folder.glob("samples_*.jsonl"):
        if path.stem.removeprefix("samples_").rpartition("_")[0] in tasks:
            path.unlink()
