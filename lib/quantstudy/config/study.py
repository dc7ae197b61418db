"""A study's parameters, their defaults, and their JSON Schema. docs/parameters.md explains each."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PrivateAttr, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from quantstudy.config.fields import (
    AUTO,
    Count,
    CountOrAuto,
    CountOrZero,
    Degrees,
    EngineArgs,
    Environment,
    KeyPath,
    Limit,
    Listed,
    ListedOrNone,
    Name,
    NamesFile,
    Numeric,
    OptionalCount,
    OptionalFlag,
    OptionalPositive,
    OptionalSize,
    OptionalText,
    OrOff,
    Parsed,
    Positive,
    Section,
    Share,
    TemplateKwargs,
    Word,
    normal_key,
)
from quantstudy.config.tasks import BUILTIN, LOG, STANDARD, Budget, Task
from quantstudy.config.workloads import MAX_WORKLOADS, Slo, Workload, WorkloadEntry

BASELINE = "baseline"
CONTROL = "control"
FLOAT32 = "float32"
MODES = ("eager", "graphs", "compiled")
MAX_SCHEMES = 200
SOURCES = ("scheme", "checkpoint", "torchao_config", "recipe", "function")  # an entry has one
SWEPT_OPTIONS = (
    *("scheme", "checkpoint", "revision", "torchao_config", "recipe", "group_size", "bits", "rotate", "kv_scales"),
    *("load", "kv_cache_dtype", "pipeline_parallel", "calibration", "size", "embeddings", "head"),
)

Mode = Annotated[Literal["eager", "graphs", "compiled"], Word]
Modes = Annotated[Annotated[list[Mode], Field(min_length=1)] | None, ListedOrNone]
TableFormat = Annotated[Annotated[Literal["int4", "int8"], Word] | None, OrOff]

_HAVE_SHORT_FORMS = ("Calibration", "SchemeEntry", "Task", "Budget")
_CAN_BE_OFF = ("precision", "slo", "limit", "accuracy_budget", "tasks", "workloads", "divergence_tokens", "restarts")


class Calibration(Section):
    source: Annotated[str, NamesFile("items")] = AUTO  # the log if there is one, and else the built-in text
    samples: CountOrAuto = 0  # which the plan sizes for the model
    length: Count = 512
    subset: OptionalText = None
    split: str = "train"
    column: OptionalText = None

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        return {"source": text}


def _only_given_keys(calibration: Calibration) -> dict[str, Any]:
    """An entry stores only the keys that it gave, since the others are the study's and not the defaults."""
    return calibration.model_dump(exclude_unset=True)


CalibrationChanges = Annotated[Calibration, PlainSerializer(_only_given_keys)]


class SchemeEntry(Section):
    """One line of `schemes`, as the user wrote it."""

    name: Name | None = None
    scheme: Annotated[str | None, Word] = None
    checkpoint: Annotated[OptionalText, NamesFile("model")] = None
    revision: OptionalText = None
    torchao_config: Annotated[dict[str, Any] | str | None, Parsed, NamesFile("setting")] = None
    recipe: Annotated[dict[str, Any] | str | None, Parsed, NamesFile("setting")] = None
    function: OptionalText = None
    # The source of the user's own function or modifiers, by file. Reading and planning the study set it.
    code: SkipJsonSchema[dict[str, str]] = {}
    group_size: OptionalCount = None
    bits: Annotated[Annotated[Positive, Field(lt=16)] | None, OrOff] = None
    size: OptionalSize = None
    embeddings: TableFormat = None
    head: TableFormat = None
    rotate: OptionalFlag = None
    kv_scales: OptionalFlag = None
    ignore: Annotated[list[str], Listed] = []
    calibration: Annotated[CalibrationChanges | None, Parsed] = None
    load: Annotated[Literal["checkpoint", "on-the-fly"] | None, Word] = None
    kv_cache_dtype: OptionalText = None
    modes: Modes = None
    tensor_parallel: Annotated[Degrees | None, Parsed] = None
    pipeline_parallel: OptionalCount = None
    engine_args: EngineArgs = {}
    env: Environment = {}

    @classmethod
    def from_text(cls, text: str) -> dict[str, str]:
        return {"scheme": text}

    @property
    def tables(self) -> dict[Literal["embeddings", "head"], str]:
        """The formats that the entry asks for its embeddings and its head."""
        return {table: bits for table in ("embeddings", "head") if (bits := getattr(self, table))}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [key for key in SOURCES if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` each say what to serve; keep one")
        if self.bits and self.size:
            raise ValueError("`bits` and `size` each say how large it may be; keep one")
        if not (given or self.name or self.kv_cache_dtype):
            raise ValueError(f"needs one of `{'`, `'.join(SOURCES)}` or `kv_cache_dtype`")
        if self.function and not self.bits:
            raise ValueError("a `function` needs `bits`, which a weight takes with its share of the scales; add that")
        return self


class Study(Section):
    name: Annotated[Name | None, Parsed] = None
    model: Annotated[str, Field(min_length=1), NamesFile("model")]
    revision: OptionalText = None
    serve: OptionalText = None  # which is read into the other keys, and so is never stored
    log: Annotated[OptionalText, NamesFile("requests")] = None
    slice_by: OptionalText = None
    time_column: OptionalText = None
    public_log: bool = False
    schemes: Annotated[Annotated[list[SchemeEntry], Field(max_length=MAX_SCHEMES)] | None, ListedOrNone] = None
    max_size: OptionalSize = None
    reference: str = BASELINE
    modes: Modes = None
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Word] = "auto"
    calibration: Calibration = Calibration()
    workloads: Annotated[list[WorkloadEntry], Listed] = [WorkloadEntry(name=AUTO, by_device=True)]
    rounds: Annotated[Count, Field(ge=2)] = 10  # an interval needs two
    precision: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, Share] = 0.03
    timing_seconds: Positive = 60
    restarts: Annotated[CountOrZero, Field(le=50)] = 0
    control: bool = False
    fair_baseline: bool = True
    slo: Annotated[Slo | None, OrOff] = None
    profile: bool = False
    price_per_hour: OptionalPositive = None
    target_rate: OptionalPositive = None
    confirm_seconds: Positive = 600
    tasks: Annotated[list[Task], Listed] = [Task(name=BUILTIN), Task(name=STANDARD)]
    limit: Limit = AUTO
    accuracy_seconds: Positive = 600
    race: bool = False
    chat_template: bool = False
    chat_template_kwargs: TemplateKwargs = {}
    thinking_tokens: CountOrZero = 8192
    add_bos: OptionalFlag = None
    context_length: Annotated[Annotated[Count, Field(ge=16)] | None, OrOff] = None
    divergence_tokens: CountOrZero = 16384
    accuracy_budget: Annotated[Budget | None, OrOff] = Budget(recovery=99, kl=0.1)
    data_dir: Annotated[OptionalText, NamesFile("mirror")] = None
    task_dir: Annotated[OptionalText, NamesFile("tasks")] = None
    devices: Annotated[list[Annotated[int, Field(ge=0), Numeric]] | None, ListedOrNone] = None
    tensor_parallel: Degrees = 1
    pipeline_parallel: Count = 1
    gpu_memory_utilization: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Share] = None
    memory_gb: OptionalPositive = None
    engine_args: EngineArgs = {}
    env: Environment = {}
    trust_remote_code: Annotated[bool, BeforeValidator(lambda value: value or False)] = False  # None is unset
    start_timeout: Count = 1800
    executor: Annotated[Literal["local", "ray"], Word] = "local"
    ray_address: OptionalText = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Numeric] = 0
    output_dir: Annotated[str, Field(min_length=1), NamesFile("output")] = "runs"
    # The `flags` and `env` by which the command of `serve` is reached. Reading that command sets them.
    from_serve: SkipJsonSchema[dict[str, dict[str, Any]]] = {}
    # By scheme and task, the items of an earlier run. `reproduce` sets them.
    repeats: SkipJsonSchema[dict[str, dict[str, int]]] = {}

    _places: dict[KeyPath, str] = PrivateAttr(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _is_one_folder(cls, name: str | None) -> str | None:
        if name and (name.startswith(".") or re.search(r"[/\\]", name)):
            raise ValueError("is a folder's name, so it takes no slash or leading dot; `output_dir` says where it goes")
        return name

    @model_validator(mode="after")
    def _asks_something_once(self) -> Self:
        if contradictions := list(self._contradictions()):
            raise ValueError("\n".join(contradictions))
        return self

    def _contradictions(self) -> Iterator[str]:
        if not self.workloads and not self.tasks:
            yield "with no workloads and no tasks there is nothing to measure; add one"
        if len(self.workloads) > 1 and any(entry.by_device for entry in self.workloads):
            yield "`auto` stands for all the workloads, so it cannot be among others; remove it"
        if len(self.swept) > MAX_WORKLOADS:
            yield f"the study has {len(self.swept)} workloads, and the limit is {MAX_WORKLOADS}; split it"
        if self.ray_address and self.executor != "ray":
            yield "`ray_address` has no effect without `executor: ray`; add that"
        if self.executor == "ray" and self.devices:
            yield "Ray hands out the GPUs, so `devices` cannot choose them; remove it"
        if not self.tasks and self.accuracy_budget and self.accuracy_budget.fail_on != "never":
            yield "with no tasks, `fail_on` has nothing to judge; add a task"
        if self.max_size and not self.tasks:
            yield "`max_size` picks the closest scheme by its KL, so it needs `tasks`"
        if self.target_rate and not self.workloads:
            yield "`target_rate` needs a server's capacity; add a workload"
        if self.race and not (self.tasks and self.accuracy_budget):
            yield "`race` drops schemes by their accuracy, so it needs `tasks` and an `accuracy_budget`"
        has_log_task = any(task.is_requests and task.name == LOG for task in self.tasks)
        has_log_workload = any(load.from_log for load in self.workloads)
        if not self.log and (self.slice_by or has_log_task or has_log_workload or self.calibration.source == LOG):
            yield "`slice_by`, and a task, workload or calibration called `log`, need a log; name its file as `log`"
        names = [item.name for item in self.swept if not item.from_log] + [item.name for item in self.tasks]
        for kind, twice in [("workload or task", repeated(names)), ("device", repeated(self.devices or []))]:
            if twice:
                yield f"the {kind} `{twice[0]}` is there twice; remove or rename one"

    @property
    def swept(self) -> list[Workload]:
        """Every workload as it was written, with lists spelt out."""
        return [workload for entry in self.workloads for workload in entry.sweep(self.slo)]

    def is_like(self, other: "Study") -> bool:
        """Whether two studies ask the same. A study without a `name` finds its run by this, after any edit of code."""
        return self.without_code().model_dump(mode="json") == other.without_code().model_dump(mode="json")

    def without_code(self) -> Self:
        schemes = self.schemes and [entry.model_copy(update={"code": {}}) for entry in self.schemes]
        return self.model_copy(update={"schemes": schemes})

    @property
    def has_private_log(self) -> bool:
        return bool(self.log) and not self.public_log

    @property
    def run_folder(self) -> Path:
        name = self.name or Path(self.model).expanduser().resolve().name.lstrip(".")
        return Path(self.output_dir).expanduser().resolve() / name

    @property
    def data_folder(self) -> Path:
        """Where lm-eval runs: the `datasets` library takes a relative folder named like a hub id before the hub."""
        return Path(self.data_dir or ".").expanduser().resolve()

    def place(self, *path: str | int) -> str:
        """`file, line N: ` for a value that came from a file, to start an error message with."""
        return place_in(self._places, path)


def normal_path(path: KeyPath) -> KeyPath:
    """The path with each key in the spelling that the fields have."""
    return tuple(part if isinstance(part, int) else normal_key(part) for part in path)


def place_in(places: dict[KeyPath, str], path: KeyPath) -> str:
    """`file, line N: ` for a value, or for the nearest one around it that has a place."""
    path = normal_path(path)
    for end in range(len(path), -1, -1):
        if path[:end] in places:
            return f"{places[path[:end]]}: "
    return ""


def repeated(items: Iterable[Any]) -> list[Any]:
    """The items that occur more than once."""
    return [item for item, count in Counter(items).items() if count > 1]


def study_schema() -> str:
    """Writes a JSON Schema of study files, for editors. It allows the short forms, and `plan` remains the judge."""
    schema = _loosen(Study.model_json_schema())
    for name in _HAVE_SHORT_FORMS:
        schema["$defs"][name]["type"] = ["object", "string", "number"]
    for size in (schema["properties"]["max_size"], schema["$defs"]["SchemeEntry"]["properties"]["size"]):
        size["anyOf"].append({"type": "string"})
    calibration = schema["$defs"]["Calibration"]["properties"]
    calibration["samples"] = {"anyOf": [calibration["samples"], {"const": AUTO}]}
    for options, names in [
        (schema["$defs"]["SchemeEntry"]["properties"], SWEPT_OPTIONS),
        (calibration, [*calibration]),
    ]:
        for name in names:
            options[name] = {"anyOf": [options[name], {"type": "array", "items": options[name]}]}
    for name in _CAN_BE_OFF:
        schema["properties"][name] = {"anyOf": [schema["properties"][name], {"enum": [False, "off", None]}]}
    schema["properties"]["workloads"]["anyOf"].append({"const": "auto"})
    schema["properties"]["workloads"]["anyOf"][0]["anyOf"][0]["default"] = "auto"
    for name in ("input_tokens", "output_tokens"):  # a range
        schema["$defs"]["WorkloadEntry"]["properties"][name]["anyOf"].append({"type": ["string", "object"]})
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["serve"]}]
    del schema["$defs"]["Task"]["required"]  # its file can name it
    schema["$defs"]["Budget"]["properties"]["recovery"]["anyOf"].append({"type": "string", "pattern": "%$"})
    schema["properties"]["precision"]["anyOf"].append({"type": "string", "pattern": "%$"})
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema, indent=1)


def _loosen(node: Any) -> Any:
    """Widens a schema to the short forms: one item for a list of it, and a number as a variable's value."""
    if isinstance(node, list):
        return [_loosen(item) for item in node]
    if not isinstance(node, dict):
        return node
    names = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    node = {names.get(key, key): _loosen(value) for key, value in node.items() if key != "title"}
    if node.get("additionalProperties") == {"type": "string"}:
        node["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    return {"anyOf": [node, node["items"]]} if node.get("type") == "array" else node
