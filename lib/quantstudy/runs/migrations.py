"""Reading what earlier formats stored. A run's files are not changed until a study adds to it."""

from typing import Any

from quantstudy.config.study import Study
from quantstudy.runs.records import Effort, GroupResult, Scores
from quantstudy.schemes import torchao
from quantstudy.schemes.weights import Packing


def plan_from_format_1(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a scheme's weights and settings in one mapping, and scored every scheme for itself."""
    stamps = plan["stamps"]
    cache_keys = stamps | {"predictions": stamps["schemes"], "are_of_format_1": True}
    # Each of the nested models takes its own fields from the old mapping.
    schemes = [
        scheme | {"weights": scheme | {"packing": _packing_in_format_1(scheme)}, "server": scheme}
        for scheme in plan["schemes"]
    ]
    return plan | {"cache_keys": cache_keys, "schemes": schemes}


def _packing_in_format_1(scheme: dict[str, Any]) -> Packing:
    if scheme["library"] == "torchao":
        return torchao.packing_of(scheme["recipe"])
    if scheme["library"] == "llmcompressor":
        return Packing(in_int32=scheme["bits"] == 4)
    return Packing.of_checkpoint(scheme["source"]["config"].get("quantization_config") or {})


def complete_group(group: GroupResult, study: Study) -> None:
    """In format 1 a timing's effort was always that of the run's study."""
    group.effort = group.effort or Effort.of(study)


def complete_scores(scores: Scores, study: Study) -> None:
    """In format 1 an entry's limit was always that of the run's study."""
    for task in study.tasks:
        limit = task.limit or study.limit
        if task.name in scores.seconds and limit != "auto":
            scores.limits.setdefault(task.name, limit)
