"""Reading what earlier formats stored. Each step brings a run to the next format, in memory alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy import redaction
from quantstudy.config.flags import Flags
from quantstudy.errors import BadInputError
from quantstudy.files import file_name, own_files
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import (
    Effort,
    Outcome,
    Profile,
    Quantized,
    RateSearch,
    Scores,
    ScoringEnd,
    Stored,
    Texts,
    TimedRounds,
)
from quantstudy.schemes import torchao
from quantstudy.schemes.scheme import Packing
from quantstudy.schemes.server_spec import tokenizer_flags

_EXPOSED = ("env", "engine_args", "command", "arguments", "error", "reason")


def plan_from_format_1(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a scheme's weights and settings in one mapping, and scored every scheme for itself."""
    stamps = plan["stamps"]
    cache_keys = stamps | {"predictions": stamps["schemes"]}
    # Each of the nested models takes its own fields from the old mapping.
    schemes = [
        scheme | {"weights": scheme | {"packing": _packing_in_format_1(scheme)}, "server": scheme}
        for scheme in plan["schemes"]
    ]
    return plan | {"cache_keys": cache_keys, "schemes": schemes}


def plan_from_format_2(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 2 held each command as a list of words."""
    model = Checkpoint.model_validate(plan["schemes"][0]["weights"]["source"])
    revisions = {scheme["name"]: scheme["weights"]["source"]["revision"] for scheme in plan["schemes"]}
    for scheme in plan["schemes"]:
        scheme["settings"] = scheme["server"] | {"flags": scheme["server"]["engine_args"]}
    for variant in (variant for variant in plan["variants"] if variant["command"]):
        _, _, folder, *words = variant["command"]
        measured = from_words(words)
        deployment = variant["deployment"]
        # These servers were measured with vLLM's own sampling defaults, and so are deployed with them.
        flags = {"generation_config": measured.get("generation_config")}
        flags |= tokenizer_flags(model) if revisions[variant["scheme"]] != model.revision else {}
        variant["server"] = deployment | {
            "folder": folder,
            "measuring": {"flags": measured, "env": variant["env"]},
            "deploying": {"flags": flags | from_words(deployment["arguments"]), "env": deployment["env"]},
        }
    return plan


def from_words(words: list[str]) -> Flags:
    """The flags of a command that format 2 stored, whose words are all long flags and their values."""
    values: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            texts = values[name.replace("-", "_")] = [value] if equals else []
        else:
            texts.append(word)
    flags: Flags = {name.removeprefix("no_"): not name.startswith("no_") for name in values if not values[name]}
    return flags | {name: texts if len(texts) > 1 else texts[0] for name, texts in values.items() if texts}


def _packing_in_format_1(scheme: dict[str, Any]) -> Packing:
    if scheme["library"] == "torchao":
        return torchao.packing_of(scheme["recipe"])
    if scheme["library"] == "llmcompressor":
        return Packing(in_int32=scheme["bits"] == 4)
    return Packing.of_checkpoint(scheme["source"]["config"].get("quantization_config") or {})


def plan_from_format_3(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 3 kept all that planning had filled in within the study."""
    study = plan["study"]
    found = study.pop("found", {})
    study |= {"from_serve": found.get("serve", {}), "repeats": found.get("repeats", {})}
    filled_in = {name: study[name] for name in ("tasks", "target_rate", "chat_template_kwargs") if name in study}
    filled_in |= {name: found[name] for name in ("untested", "contents") if name in found}
    return plan | filled_in | {"folder": study.get("name") or "run", "kept_log": found.get("log")}


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The content of a run.json of any format, with its plan in the present one."""
    steps = [plan_from_format_1, plan_from_format_2, plan_from_format_3][int(manifest["format"]) - 1 :]
    plan = without_secrets(manifest["plan"], secrets_in(manifest["plan"])) if steps else manifest["plan"]
    for step in steps:
        plan = step(plan)
    return manifest | {"plan": plan}


def record_files(folder: Path) -> list[Path]:
    """The files in which formats 1 to 3 kept their records."""
    named = r"[a-z0-9_][a-z0-9._-]*\.json"
    folders = [folder / "accuracy", folder / "quantized", *sorted(folder.glob("texts/*/"))]
    return own_files(folder / "groups", r"\d+\.json") + [path for each in folders for path in own_files(each, named)]


def records_from_format_3(folder: Path, manifest: dict[str, Any], plan: Plan) -> Iterator[Stored]:
    """Formats 1 to 3 rewrote one file for each group and each scheme, and held only what counted for their plan."""
    secrets = secrets_in(manifest["plan"])

    def read(path: Path) -> Any:
        try:
            return without_secrets(json.loads(path.read_bytes()), secrets) if path.exists() else None
        except ValueError:
            raise BadInputError(f"{path} is damaged. Restore it from a copy of the run.") from None

    for path in own_files(folder / "groups", r"\d+\.json"):
        yield from _records_of_group(read(path), plan)
    present = {"group": plan.groups[0].number if plan.groups else 0}
    for scheme in plan.schemes:
        name = file_name(scheme.name)
        if quantized := read(folder / "quantized" / f"{name}.json"):
            yield Quantized.model_validate(quantized | present)
        if scores := read(folder / "accuracy" / f"{name}.json"):
            yield from _records_of_scores(scores, plan)
        for task in plan.tasks:
            if items := read(folder / "texts" / name / f"{file_name(task.name)}.json"):
                yield Texts(scheme=scheme.name, task=task.name, items=items)


def _records_of_group(group: dict[str, Any], plan: Plan) -> Iterator[Stored]:
    place = {"group": group["number"], "repeat": group.get("repeat", 0)}
    of_group = {"is_finished": group.get("finished", True), "memory_bandwidth": group.get("memory_bandwidth")}
    for index, outcome in enumerate(group["outcomes"]):
        pauses = {"pauses": 0 if index else group.get("pauses", 0)}
        yield Outcome.model_validate(outcome | place | of_group | pauses)
    blocks = group.get("blocks", [])
    for workload in dict.fromkeys(block["workload"] for block in blocks):
        yield TimedRounds(
            **place,
            workload=workload,
            blocks=[block for block in blocks if block["workload"] == workload],
            stopped_by=group.get("stopped_by", {}).get(workload, "rounds"),
            effort=group.get("effort") or Effort.of(plan.study),
            settled=group.get("settled", {}).get(workload, []),
            rivalry=plan.rivalry,
            scheme_keys=plan.cache_keys.schemes,
        )
    for search in group.get("searches", []):
        yield RateSearch.model_validate(search | place | {"rivalry": plan.rivalry})
    for profile in group.get("profiles", []):
        yield Profile.model_validate(profile | place)


def _records_of_scores(scores: dict[str, Any], plan: Plan) -> Iterator[Stored]:
    goal = scores.get("goal")
    limits = {}
    for entry in (entry for entry in plan.tasks if entry.name in scores["seconds"]):
        if tasks := [task for task in scores["tasks"] if task["entry"] == entry.name]:
            yield Scores.model_validate(scores | {"tasks": tasks})
        limit = plan.limit_of(entry)
        if limit != "auto":  # format 1 stored no limits, since they were always the study's
            limits[plan.cache_keys.tasks[entry.name]] = scores.get("limits", {}).get(entry.name, limit)
        elif goal:
            limits[plan.cache_keys.tasks[entry.name]] = limit
    no_goal = {"recovery": None, "kl": None, "seconds": 0}
    yield ScoringEnd.model_validate({"scheme": scores["scheme"], "limits": limits} | (goal or no_goal))


def secrets_in(plan: dict[str, Any]) -> redaction.Secrets:
    """Earlier releases stored the values of `env` and `engine_args` as they were given."""
    found: redaction.Secrets = {}
    redaction.conceal(plan["study"], found)
    return found


def without_secrets(stored: Any, secrets: redaction.Secrets, is_exposed: bool = False) -> Any:
    """A stored plan or record, with a reference wherever it holds one of these."""
    if isinstance(stored, dict):
        return {key: without_secrets(item, secrets, is_exposed or key in _EXPOSED) for key, item in stored.items()}
    if isinstance(stored, list):
        return [without_secrets(item, secrets, is_exposed) for item in stored]
    if not is_exposed or isinstance(stored, bool):
        return stored
    whole = [f"${{{name}}}" for name, secret in secrets.items() if secret == str(stored)]
    return whole[0] if whole else redaction.scrubber(secrets)(stored) if isinstance(stored, str) else stored
