"""The checks that the libraries make themselves: vLLM of commands, the quantizers of recipes, lm-eval of tasks."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.config.scope import Scope
from quantstudy.data.task_files import matching_tasks
from quantstudy.data.task_sizes import known_size
from quantstudy.diagnosis.causes import find_cause
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.files import fingerprint
from quantstudy.hardware import Gpu, Machine
from quantstudy.models.checkpoint import Checkpoint, ModelFiles, download, find_files
from quantstudy.models.footprint import Footprint
from quantstudy.models.quant_config import describe_quantization, group_size_of
from quantstudy.models.shape import Shape
from quantstudy.planning.checks.sharding import layouts, whole_experts
from quantstudy.planning.incompatibility import Change, Incompatibility, setting
from quantstudy.planning.servers import describe_server
from quantstudy.processes.inspector import CAPABLE_GPU, Answer, ask, usage_error
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import ServerSpec, Setup
from quantstudy.schemes.settings import ONLY_DEPLOYED
from quantstudy.schemes.weights import Packing, Reach

_LONGEST_REFUSAL = 400
_OF_A_RECIPE = {"source", "library", "recipe", "load", "ignore", "dtype", "working_dtype", "trust_remote_code"}


class LibraryChecks:
    """Puts one study to the libraries, and keeps a list of the checks that they could not make."""

    def __init__(self, scope: Scope, machine: Machine) -> None:
        self._scope = scope
        self._machine = machine
        self._any_gpu = [CAPABLE_GPU] if machine.gpus else []
        self.model: Checkpoint | None = None  # the study's, once it is found
        self._files: dict[Path, Answer] = {}
        self.unchecked: dict[str, str] = {}  # what, and why

    def shape_of(self, files: ModelFiles) -> Shape:
        """Refuses a model that vLLM or transformers cannot describe."""
        trusts = self._scope.study.trust_remote_code
        if trusts:
            download(files, weights=False)
        answer = self._ask("shape", files, self._any_gpu, folder=str(files.folder), trust_remote_code=trusts)
        if not answer.facts:
            advice = _advice_on(answer.reason, "Choose a language model that vLLM and transformers both know.")
            raise BadInputError(f"The layers of {files.source} cannot be built: {_sentence(answer.reason)} {advice}")
        return Shape.model_validate(answer.facts)

    def resolve_settings(self, scheme: Scheme) -> None:
        """Notes on the scheme the mode and the context that vLLM makes of the user's flags, without the study's."""
        settings = scheme.settings
        if settings.draft_model and "/" in settings.draft_model:
            find_files(settings.draft_model)  # vLLM is asked offline, and needs its config
        flags = {name: value for name, value in settings.flags.items() if name not in ONLY_DEPLOYED} | {
            "dtype": scheme.weights.dtype,
            "kv_cache_dtype": settings.kv_cache_dtype,
            "tensor_parallel_size": settings.tensor_parallel,
            "pipeline_parallel_size": settings.pipeline_parallel,
            "trust_remote_code": scheme.weights.trust_remote_code,
        }
        spec = ServerSpec(folder="", shared=Setup(flags=flags, env=settings.env))
        facts = self._ask_about_server(scheme, spec, self._machine.gpus[:1] * scheme.devices).facts
        settings.context = settings.max_model_len
        if not facts:  # the check of each variant gives the reason
            return
        scheme.given_mode = facts["mode"]
        scheme.compiles_without_graphs = facts["mode"] == "compiled" and not facts["has_graphs"]
        if flags.get("hf_overrides"):
            settings.context = settings.max_model_len or facts["context"]

    def check_files(self, source: Checkpoint) -> Answer:
        """Holds a checkpoint against its config, and the study's tokenizer against it."""
        if source.folder not in self._files:
            self._files[source.folder] = self._check_files(source, self.model or source)
        return self._files[source.folder]

    def _check_files(self, source: Checkpoint, model: Checkpoint) -> Answer:
        trusts = self._scope.study.trust_remote_code
        answer = self._ask(
            "files",
            source,
            self._any_gpu,
            checkpoint=source.model_dump(mode="json", exclude={"shape", "hub_problem"}),
            tensors=sorted(source.tensors()),
            trust_remote_code=trusts,
        )
        self._note(f"the files of {source.source}", answer)
        if answer.refusal or not model.weight_files or (model.hub_problem and model.missing_files()):
            return answer
        download(model, weights=False)
        of_tokenizer = self._ask(
            "tokenizer",
            model,
            self._any_gpu,
            model=model.model_dump(mode="json", exclude={"shape", "hub_problem"}),
            rows=source.shape.vocabulary,
            trust_remote_code=trusts,
        )
        self._note(f"the tokenizer of {model.source}", of_tokenizer)
        return answer._replace(refusal=of_tokenizer.refusal)

    def check_tasks(self) -> None:
        scope = self._scope
        named = {
            index: task for index, task in enumerate(scope.study.tasks) if task.is_from_lm_eval and not task.config
        }
        if all(known_size(task.name) for task in named.values()):  # listing lm-eval's tasks takes seconds
            return
        folder = Path(scope.study.task_dir).expanduser().resolve() if scope.study.task_dir else None
        answer = ask(
            "tasks", {"task_dir": folder and str(folder)}, self._any_gpu, depends_on=folder and fingerprint(folder)
        )
        self._note("the names of the tasks", answer)
        mistakes = Mistakes()
        for index, task in named.items() if answer.facts else []:
            with mistakes.noted(), at_place(scope.study.place("tasks", index)):
                matching_tasks(task, answer.facts, scope.study)
        mistakes.refuse()

    def check_recipe(self, scheme: Scheme) -> Iterator[Incompatibility]:
        """Has the scheme's library read its recipe, and notes on its weights what that will do."""
        weights = scheme.weights
        if weights.library in (None, "torchao"):
            return
        recipe = weights.model_dump(mode="json", include=_OF_A_RECIPE)
        answer = self._ask("recipe", scheme.source, self._any_gpu, weights=recipe)
        if not answer.facts:
            reason = f"{weights.library} refuses the recipe of `{scheme.name}`: {_sentence(answer.reason)}"
            if not weights.method:
                raise BadInputError(f"{self._scope.study.place('schemes')}{reason} Mend the recipe.")
            yield Incompatibility(reason, "Use the pinned environment (docs/setup.md).")
        weights.reach = Reach.model_validate(answer.facts)
        if weights.library == "llmcompressor" and weights.reach.config and not weights.method:
            weights.packing = Packing.of_checkpoint(weights.reach.config)
            weights.group_size = group_size_of(weights.reach.config)

    def try_torchao(self, scheme: Scheme) -> str | None:
        """Has torchao apply the config to small layers. Notes the result on the weights, or returns what went wrong."""
        weights = scheme.weights
        answer = self._ask(
            "torchao",
            scheme.source,
            self._machine.gpus[:1],
            weights=weights.model_dump(mode="json", include={*_OF_A_RECIPE, "parts"}),
            tensor_parallel=scheme.settings.tensor_parallel,
        )
        self._note(f"the config of {scheme.name}", answer)
        if answer.facts:
            weights.reach = Reach.model_validate(answer.facts)
        return answer.refusal and _sentence(answer.refusal)

    def check_server(self, scheme: Scheme, mode: str, scope: Scope, machine: Machine) -> Iterator[Incompatibility]:
        """Has vLLM build the scheme's layers and resolve the variant's command. Notes their size and its footprint."""
        gpus = machine.gpus[: scheme.devices]
        asked = scheme.model_copy(update={"footprint": None})  # so that every mode has the same limits
        eager = describe_server(asked, "eager", self.model or scheme.source, scope, machine)
        in_mode = describe_server(asked, mode, self.model or scheme.source, scope, machine)
        builds = scheme.is_quantized or not gpus or scheme.devices > 1
        to_be_saved = scheme.weights.reach.config if scheme.weights.load == "checkpoint" else None
        built = self._ask_about_server(scheme, eager, gpus, to_be_saved, builds)
        resolved = self._ask_about_server(scheme, in_mode, gpus, to_be_saved)
        for answer in (built, resolved):
            if not answer.facts:
                yield _refused(scheme, answer)
        if (served := resolved.facts["mode"]) != mode:
            what = "turns torch.compile off" if mode == "compiled" else f"serves it as `{served}`"
            tries = [setting("modes", [served])]
            yield Incompatibility(f"vLLM {what} for this architecture or these settings.", tries=tries)
        # Every kernel needs as much memory, and those of this generation are in either build of vLLM.
        gpus = [gpu.model_copy(update={"capability": CAPABLE_GPU.capability}) for gpu in gpus]
        eager.shared.flags.pop("attention_backend", None)
        self._note_size(scheme, eager, gpus)
        eager.shared.flags |= {"quantization": None, "quantization_config": None}
        eager.shared.flags |= {"hf_overrides": scheme.settings.flags.get("hf_overrides")}
        eager.shared.flags |= {"kv_cache_dtype": built.facts["kv_cache_dtype"]}
        answer = self._ask_about("footprint", scheme, eager, gpus)
        if not answer.facts:
            yield _refused(scheme, answer)
        scheme.footprint = Footprint.model_validate(answer.facts)

    def _note_size(self, scheme: Scheme, spec: ServerSpec, gpus: list[Gpu]) -> None:
        """Takes the size of a given checkpoint, or of a quantization of vLLM's, from the layers that it built."""
        weights = scheme.weights
        format = weights.stored_format or scheme.settings.quantization
        if weights.library or format in (None, "bitsandbytes", "torchao"):  # their tensors take shape while loading
            return
        facts = self._ask_about_server(scheme, spec, gpus, builds=True).facts or {}
        parameters_by_bits = facts.get("parameters_by_bits")
        if parameters_by_bits is None:
            if not (scheme.source.quantization and scheme.source.weight_file_bytes):
                self.unchecked[f"the size of {scheme.name}"] = "an error in its layers, so the config had to tell"
            return
        weights.reach = Reach.model_validate({"parameters_by_bits": parameters_by_bits})
        if scheme.source.quantization:
            _, separator, about_server = scheme.summary.partition("; ")
            label = describe_quantization(scheme.source.quantization, map(float, parameters_by_bits))
            scheme.summary = f"{label}{separator}{about_server}"

    @contextlib.contextmanager
    def only_trying(self) -> Iterator[None]:
        """For checks of a remedy, whose gaps are not the plan's."""
        unchecked = dict(self.unchecked)
        try:
            yield
        finally:
            self.unchecked = unchecked

    def notes(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for what, why in self.unchecked.items():
            by_reason.setdefault(why, []).append(what)
        return [
            f"Not checked: {', '.join(whats)}. The library raised {_sentence(why)}" for why, whats in by_reason.items()
        ]

    def _ask_about_server(
        self,
        scheme: Scheme,
        spec: ServerSpec,
        gpus: list[Gpu],
        quantization: dict[str, Any] | None = None,
        builds: bool = False,
    ) -> Answer:
        answer = self._ask_about("server", scheme, spec, gpus, quantization=quantization, builds=builds)
        if answer.facts and "usage_error" in answer.facts:
            with at_place(self._scope.study.place("engine_args")):
                raise usage_error(f"the flags of `{scheme.name}`", answer.facts["usage_error"])
        return answer

    def _ask_about(self, question: str, scheme: Scheme, spec: ServerSpec, gpus: list[Gpu], **more: Any) -> Answer:
        more |= {"spec": spec.model_dump(include={"shared", "measuring"}) | {"folder": ""}}
        source = scheme.source
        return self._ask(
            question, source, gpus, spec.shared.env, scheme.settings.files, folder=str(source.folder), **more
        )

    def _ask(
        self,
        question: str,
        files: ModelFiles,
        gpus: list[Gpu],
        env: dict[str, str] | None = None,
        other_files: object = None,
        /,
        **arguments: Any,
    ) -> Answer:
        """Asks about a model. The answer holds for any with the same files, wherever they lie."""
        content = files.digest_of_files()
        aliases = {str(files.folder): f"<folder {content}>", files.revision: f"<revision {content}>"}
        cpu_flags = [] if gpus else self._machine.cpu_flags
        return ask(question, arguments, gpus, env, [other_files, cpu_flags], aliases)

    def _note(self, what: str, answer: Answer) -> None:
        if answer.error:
            self.unchecked[what] = answer.error


def _advice_on(error: str, otherwise: str) -> str:
    cause = find_cause(error)
    return cause.remedy if cause else otherwise


def _sentence(text: str) -> str:
    text = re.sub(r"(?<=capability: )(\d+)(\d)", r"\1.\2", text)
    return f"{text[:_LONGEST_REFUSAL].rstrip('. ')}."


def _refused(scheme: Scheme, answer: Answer) -> Incompatibility:
    """vLLM's own words, with the settings to try that they point to."""
    refusal = answer.reason
    tries: list[list[Change]] = []
    if re.search(r"kv.cache", refusal, re.IGNORECASE):
        tries.append(setting("kv_cache_dtype", "fp8_e4m3", "auto"))
    elif re.search(r"dtype|float\d\d", refusal):
        tries.append(setting("dtype", "bfloat16", "float16", "float32"))
    elif scheme.devices > 1 and re.search(r"divisible|parallel|partition|aligned", refusal):
        tries += [whole_experts(scheme), layouts(scheme, scheme.devices)]
    advice = _advice_on(refusal, "Choose another checkpoint or scheme, or other `engine_args`.")
    what = "refuses it" if answer.refusal else "cannot say what it would take to serve it"
    return Incompatibility(f"vLLM {what}: {_sentence(refusal)}", advice, tries)
