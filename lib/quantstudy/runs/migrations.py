"""Reading what earlier formats stored. A run's files are not changed until a study adds to it."""

from typing import Any

from quantstudy import redaction
from quantstudy.config.flags import Flags
from quantstudy.config.study import Study
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.runs.records import Effort, GroupResult, Scores
from quantstudy.schemes import torchao
from quantstudy.schemes.server_spec import tokenizer_flags
from quantstudy.schemes.weights import Packing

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


def complete_group(group: GroupResult, study: Study) -> None:
    """In format 1 a timing's effort was always that of the run's study."""
    group.effort = group.effort or Effort.of(study)


def complete_scores(scores: Scores, study: Study) -> None:
    """In format 1 an entry's limit was always that of the run's study."""
    for task in study.tasks:
        limit = task.limit or study.limit
        if task.name in scores.seconds and not isinstance(limit, str):
            scores.limits.setdefault(task.name, limit)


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
