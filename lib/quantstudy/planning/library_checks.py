"""The libraries are asked about a study: vLLM about commands, the quantizers about recipes, lm-eval about tasks.

Each check returns what was found, and changes nothing that it was given.
"""

import copy
from pathlib import Path
from typing import Any

from quantstudy.config.scope import Scope
from quantstudy.data.builtin import known_size
from quantstudy.data.lm_eval_tasks import matching_tasks
from quantstudy.diagnosis import find_cause
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.files import fingerprint, user_path
from quantstudy.hardware import Gpu
from quantstudy.models.checkpoint import Checkpoint, ModelFiles, download, find_files
from quantstudy.models.shape import Shape
from quantstudy.planning.servers import describe_server
from quantstudy.processes.inspector import CAPABLE_GPU, Answer, ask, usage_error
from quantstudy.schemes.catalogue import LIBRARIES, library_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import ONLY_DEPLOYED, ServerSpec, Setup

_OF_A_RECIPE = {"source", "library", "recipe", "code", "load", "ignore", "parts"}
_OF_A_RECIPE |= {"dtype", "working_dtype", "trust_remote_code"}


class LibraryChecks:
    """Puts one study to the libraries, and keeps a list of the checks that they could not make."""

    def __init__(self, scope: Scope) -> None:
        self._study = scope.study
        self._machine = scope.machine
        self._any_gpu = [CAPABLE_GPU] if scope.machine.gpus else []
        self._files: dict[Path, Answer] = {}
        self._unchecked: dict[str, str] = {}  # what, and why
        self.model: Checkpoint | None = None  # the study's, once it is found

    def for_trying(self) -> "LibraryChecks":
        """A copy for the checks of a remedy, whose gaps are not the plan's."""
        other = copy.copy(self)
        other._unchecked = {}
        return other

    def notes(self) -> list[str]:
        return [f"Not checked: {what}. The library raised {why}" for what, why in self._unchecked.items()]

    def shape_of(self, files: ModelFiles) -> Shape:
        """Finds a model's layers, and refuses one that vLLM or transformers cannot describe."""
        trusts = self._study.trust_remote_code
        if trusts:
            download(files, weights=False)
        answer = self._ask("shape", files, {"folder": str(files.folder), "trust_remote_code": trusts})
        if not answer.facts:
            advice = advice_on(answer.reason, "Choose a language model that vLLM and transformers both know.")
            raise BadInputError(f"The layers of {files.source} cannot be built: {answer.reason} {advice}")
        return Shape.model_validate(answer.facts)

    def check_tasks(self) -> None:
        study = self._study
        named = {index: task for index, task in enumerate(study.tasks) if task.is_from_lm_eval and not task.config}
        if all(known_size(task.name) for task in named.values()):  # listing lm-eval's tasks takes seconds
            return
        folder = user_path(study.task_dir).resolve() if study.task_dir else None
        content = folder and fingerprint(folder)
        answer = ask("tasks", {"task_dir": folder and str(folder)}, self._any_gpu, depends_on=content)
        self._note("the names of the tasks", answer)
        mistakes = Mistakes()
        for index, task in named.items() if answer.facts else []:
            with mistakes.noted(), at_place(study.place("tasks", index)):
                matching_tasks(task, answer.facts, study)
        mistakes.refuse()

    def check_files(self, source: Checkpoint) -> Answer:
        """Holds a checkpoint's whole files against its config, and the study's tokenizer against its embeddings."""
        if source.folder not in self._files:
            stray = source.stray_weights()
            self._files[source.folder] = Answer(refusal=stray) if stray else self._check_files(source)
        return self._files[source.folder]

    def _check_files(self, source: Checkpoint) -> Answer:
        def about(files: Checkpoint) -> dict[str, Any]:
            described = files.model_dump(mode="json", exclude={"shape", "hub_problem"})
            return {"checkpoint": described, "trust_remote_code": self._study.trust_remote_code}

        answer = self._ask("files", source, about(source) | {"tensors": sorted(source.tensors())})
        self._note(f"the files of {source.source}", answer)
        model = self.model or source
        if answer.refusal or not model.weight_files or (model.hub_problem and model.missing_files()):
            return answer
        download(model, weights=False)
        of_tokenizer = self._ask("tokenizer", model, about(model) | {"rows": source.shape.vocabulary})
        self._note(f"the tokenizer of {model.source}", of_tokenizer)
        return answer._replace(refusal=of_tokenizer.refusal)

    def reach_of(self, scheme: Scheme) -> Answer:
        """Asks the scheme's library what its recipe or config will do. The facts are those of a `Reach`."""
        weights = scheme.weights.model_dump(mode="json", include=_OF_A_RECIPE)
        arguments = {"weights": weights, "tensor_parallel": scheme.settings.tensor_parallel}
        answer = self._ask(library_of(scheme.weights).question, scheme.source, arguments, self._machine.gpus[:1])
        self._note(f"the config of {scheme.name}", answer)
        return answer

    def read_settings(self, scheme: Scheme) -> dict[str, Any] | None:
        """Asks what mode and context vLLM makes of the user's flags, without the study's. None if it refuses them."""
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
        return self._ask_about("server", scheme, spec, self._machine.gpus[:1] * scheme.devices).facts

    def server_facts(self, scheme: Scheme, mode: str, scope: Scope) -> Answer:
        """Asks vLLM for a variant's `mode`, `footprint` and `parameters_by_bits`, or returns the first refusal."""
        gpus = scope.machine.gpus[: scheme.devices]
        asked = scheme.model_copy(update={"footprint": None})  # so that every mode has the same limits
        eager = describe_server(asked, "eager", self.model or scheme.source, scope)
        in_mode = describe_server(asked, mode, self.model or scheme.source, scope)
        builds = scheme.is_quantized or not gpus or scheme.devices > 1
        to_be_saved = scheme.weights.reach.config if scheme.weights.load == "checkpoint" else None
        built = self._ask_about("server", scheme, eager, gpus, quantization=to_be_saved, builds=builds)
        resolved = self._ask_about("server", scheme, in_mode, gpus, quantization=to_be_saved)
        if not (built.facts and resolved.facts):
            return resolved if built.facts else built
        # Every kernel needs as much memory, and those of this generation are in either build of vLLM.
        gpus = [gpu.model_copy(update={"capability": CAPABLE_GPU.capability}) for gpu in gpus]
        eager.shared.flags.pop("attention_backend", None)
        by_bits = self._parameters_by_bits(scheme, eager, gpus)
        eager.shared.flags |= {"quantization": None, "quantization_config": None}
        eager.shared.flags |= {"hf_overrides": scheme.settings.flags.get("hf_overrides")}
        eager.shared.flags |= {"kv_cache_dtype": built.facts["kv_cache_dtype"]}
        held = self._ask_about("footprint", scheme, eager, gpus)
        facts = {"mode": resolved.facts["mode"], "footprint": held.facts, "parameters_by_bits": by_bits}
        return Answer(facts) if held.facts else held

    def _parameters_by_bits(self, scheme: Scheme, spec: ServerSpec, gpus: list[Gpu]) -> dict[float, int] | None:
        """Takes the size of a given checkpoint, or of a quantization of vLLM's, from the layers that it builds."""
        stored_as = scheme.weights.stored_format or scheme.settings.quantization
        if not stored_as or stored_as in LIBRARIES:  # a library's tensors take their shape only while loading
            return None
        facts = self._ask_about("server", scheme, spec, gpus, builds=True).facts or {}
        if (by_bits := facts.get("parameters_by_bits")) is not None:
            return {float(bits): count for bits, count in by_bits.items()}
        if not (scheme.source.quantization and scheme.source.weight_file_bytes):
            self._unchecked[f"the size of {scheme.name}"] = "an error in its layers, so the config had to tell."
        return None

    def _ask_about(self, question: str, scheme: Scheme, spec: ServerSpec, gpus: list[Gpu], **more: Any) -> Answer:
        """Asks about one of the scheme's servers. Flags that vLLM's parser does not take are bad input."""
        described = spec.model_dump(include={"shared", "measuring"}) | {"folder": ""}
        arguments = {"spec": described, "folder": str(scheme.source.folder), **more}
        answer = self._ask(question, scheme.source, arguments, gpus, spec.shared.env, scheme.settings.files)
        if answer.facts and "usage_error" in answer.facts:
            with at_place(self._study.place("engine_args")):
                raise usage_error(f"the flags of `{scheme.name}`", answer.facts["usage_error"])
        return answer

    def _ask(
        self,
        question: str,
        files: ModelFiles,
        arguments: dict[str, Any],
        gpus: list[Gpu] | None = None,
        env: dict[str, str] | None = None,
        other_files: object = None,
    ) -> Answer:
        """Asks about a model. The answer holds for any with the same files, wherever they lie."""
        content = files.digest_of_files()
        aliases = {str(files.folder): f"<folder {content}>", files.revision: f"<revision {content}>"}
        cpu_flags = [] if self._any_gpu else self._machine.cpu_flags
        return ask(question, arguments, gpus or self._any_gpu, env, [other_files, cpu_flags], aliases)

    def _note(self, what: str, answer: Answer) -> None:
        if answer.error:
            self._unchecked[what] = answer.reason


def advice_on(error: str, otherwise: str) -> str:
    cause = find_cause(error)
    return cause.remedy if cause else otherwise
