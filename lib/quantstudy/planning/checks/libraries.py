"""The checks that the libraries make themselves: vLLM of commands, the quantizers of recipes, lm-eval of tasks."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.config.flags import Flags, merged, roughly_as_vllm_reads
from quantstudy.config.study import Study
from quantstudy.data.task_files import matching_tasks
from quantstudy.data.task_sizes import known_size
from quantstudy.diagnosis.causes import find_cause
from quantstudy.errors import BadInputError, Mistakes, at_place
from quantstudy.files import fingerprint
from quantstudy.hardware import Gpu, Machine
from quantstudy.inspector.client import Answer, Inspector
from quantstudy.models.checkpoint import Checkpoint, ModelFiles, download, find_checkpoint
from quantstudy.models.footprint import Footprint
from quantstudy.models.quant_config import group_size_of
from quantstudy.models.shape import Shape
from quantstudy.paths import COMMAND
from quantstudy.planning.checks.sharding import layouts, whole_experts
from quantstudy.planning.incompatibility import Change, Incompatibility, setting
from quantstudy.planning.servers import describe_server
from quantstudy.redaction import references_in
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import ServerSpec
from quantstudy.schemes.weights import Packing, Reach

# A shape is the same on any GPU, so it is asked of one that refuses no model.
_CAPABLE_GPU = Gpu(index=0, name="assumed GPU", capability=(9, 0), memory_bytes=80 * 10**9)
_LONGEST_REFUSAL = 400
_OF_A_RECIPE = {"source", "library", "recipe", "load", "ignore", "dtype", "working_dtype", "trust_remote_code"}


class LibraryChecks:
    """Puts one study to the libraries, and keeps a list of what they could not be asked."""

    def __init__(self, study: Study, machine: Machine, inspector: Inspector) -> None:
        self._study = study
        self._machine = machine
        self._inspector = inspector
        self.model: Checkpoint | None = None  # the study's, once it is found
        self._files: dict[Path, Answer] = {}
        self.unchecked: dict[str, str] = {}  # what, and why

    def shape_of(self, files: ModelFiles) -> Shape | None:
        trusts = self._study.trust_remote_code
        if trusts and not self._inspector.absent:
            download(files, weights=False)
        answer = self._inspector.ask(
            "shape", files.revision, self._any_machine, folder=str(files.folder), trust_remote_code=trusts
        )
        self._note(f"the size of {files.source}", answer)
        return Shape.model_validate(answer.facts) if answer.facts else None

    def read_flags(self, flags: Flags) -> Flags | None:
        """The flags as vLLM's parser reads them. Those that hold a secret stay as they are, and out of the cache."""
        secret = {name: value for name, value in flags.items() if references_in(value) or value is None}
        given = {name: value for name, value in flags.items() if name not in secret}
        answer = self._inspector.ask("flags", None, self._any_machine, given=given)
        if answer.refusal:
            raise BadInputError(_describe_usage("`engine_args`", answer.refusal))
        return None if answer.facts is None else merged(answer.facts, roughly_as_vllm_reads(secret))

    def context_of(self, scheme: Scheme) -> int | None:
        """The context that the scheme's `hf_overrides` give the model, if it has any."""
        overrides = scheme.settings.flags.get("hf_overrides")
        if not overrides:
            return None
        about: dict[str, Any] = {
            "folder": str(scheme.source.folder),
            "trust_remote_code": self._study.trust_remote_code,
        }
        answer = self._inspector.ask("context", scheme.source.revision, self._any_machine, overrides=overrides, **about)
        return answer.facts or overrides.get("max_position_embeddings")

    def check_files(self, source: Checkpoint) -> Answer:
        """Holds a checkpoint against its config, and the study's tokenizer against it."""
        if source.folder not in self._files and not self._inspector.absent:
            self._files[source.folder] = self._check_files(source, self.model or source)
        return self._files.get(source.folder, Answer())

    def _check_files(self, source: Checkpoint, model: Checkpoint) -> Answer:
        trusts = self._study.trust_remote_code
        answer = self._inspector.ask(
            "files",
            sorted(source.missing_files().keys() & {name for name in source.weight_files if name.endswith(".bin")}),
            self._any_machine,
            checkpoint=source.model_dump(mode="json", exclude={"shape", "hub_problem"}),
            tensors=sorted(source.tensors()),
            trust_remote_code=trusts,
        )
        self._note(f"the files of {source.source}", answer)
        if answer.refusal or not model.weight_files or (model.hub_problem and model.missing_files()):
            return answer
        download(model, weights=False)
        of_tokenizer = self._inspector.ask(
            "tokenizer",
            None,
            self._any_machine,
            model=model.model_dump(mode="json", exclude={"shape", "hub_problem"}),
            rows=source.shape.vocabulary,
            trust_remote_code=trusts,
        )
        self._note(f"the tokenizer of {model.source}", of_tokenizer)
        return answer._replace(refusal=of_tokenizer.refusal)

    @property
    def _any_machine(self) -> Machine:
        return self._machine.model_copy(update={"gpus": [_CAPABLE_GPU] if self._machine.gpus else []})

    def check_tasks(self) -> None:
        study = self._study
        named = {index: task for index, task in enumerate(study.tasks) if task.is_from_lm_eval and not task.config}
        if all(known_size(task.name) for task in named.values()):  # listing lm-eval's tasks takes seconds
            return
        folder = Path(study.task_dir).expanduser().resolve() if study.task_dir else None
        answer = self._inspector.ask("tasks", folder and fingerprint(folder), task_dir=folder and str(folder))
        self._note("the names of the tasks", answer)
        mistakes = Mistakes()
        for index, task in named.items() if answer.facts else []:
            with mistakes.noted(), at_place(study.place("tasks", index)):
                matching_tasks(task, answer.facts, study)
        mistakes.refuse()

    def check_recipe(self, scheme: Scheme) -> Iterator[Incompatibility]:
        """Has the scheme's library read its recipe, and notes on its weights what that will do."""
        weights = scheme.weights
        if weights.library in (None, "torchao"):
            return
        answer = self._inspector.ask("recipe", None, weights=weights.model_dump(mode="json", include=_OF_A_RECIPE))
        self._note(f"the recipe of {scheme.name}", answer)
        if answer.refusal:
            reason = f"{weights.library} refuses the recipe of `{scheme.name}`: {_sentence(answer.refusal)}"
            if not weights.method:
                raise BadInputError(f"{self._study.place('schemes')}{reason} Mend the recipe.")
            yield Incompatibility(reason, "Use the pinned environment (docs/setup.md).")
        if answer.facts:
            weights.reach = Reach.model_validate(answer.facts)
        if weights.library == "llmcompressor" and weights.reach.config and not weights.method:
            weights.packing = Packing.of_checkpoint(weights.reach.config)
            weights.group_size = group_size_of(weights.reach.config)

    def try_torchao(self, scheme: Scheme) -> str | None:
        """Has torchao apply the config to small layers. Notes the result on the weights, or returns what went wrong."""
        weights = scheme.weights
        answer = self._inspector.ask(
            "torchao",
            None,
            weights=weights.model_dump(mode="json", include={*_OF_A_RECIPE, "parts"}),
            tensor_parallel=scheme.settings.tensor_parallel,
        )
        self._note(f"the config of {scheme.name}", answer)
        if answer.facts:
            weights.reach = Reach.model_validate(answer.facts)
        return answer.refusal and _sentence(answer.refusal)

    def check_server(self, scheme: Scheme, mode: str, study: Study, machine: Machine) -> Iterator[Incompatibility]:
        """Has vLLM resolve the variant's command and build its layers, and notes the scheme's footprint."""
        asked = scheme.model_copy(update={"footprint": None})  # so that every mode has the same limits
        draft = scheme.settings.draft_model
        if draft and "/" in draft and not self._inspector.absent:
            find_checkpoint(draft, None, lambda _: scheme.source.shape)  # vLLM is asked offline, and needs its config
        for asked_mode in dict.fromkeys(["eager", mode]):
            answer = self._ask_about(
                "server",
                scheme,
                describe_server(asked, asked_mode, self.model or scheme.source, study, machine),
                machine,
                quantization=scheme.weights.reach.config,
                builds=asked_mode == "eager" and (scheme.is_quantized or not machine.gpus or scheme.devices > 1),
            )
            self._note(f"the command of {scheme.name}", answer)
            if answer.refusal:
                yield _refused(scheme, answer.refusal)
            if answer.facts and "usage_error" in answer.facts:
                usage = _describe_usage(f"command line of `{scheme.name}`", answer.facts["usage_error"])
                raise BadInputError(f"{self._study.place('engine_args')}{usage}")
        if not answer.facts:
            return
        if mode == "compiled" and not answer.facts["is_compiled"]:
            yield Incompatibility(
                "vLLM turns torch.compile off for this architecture or these settings.",
                tries=[setting("modes", ["graphs"], ["eager"])],
            )
        plain = describe_server(asked, "eager", self.model or scheme.source, study, machine)
        plain.shared.flags |= {"quantization": None, "hf_overrides": scheme.settings.flags.get("hf_overrides")}
        plain.shared.flags |= {"kv_cache_dtype": answer.facts["kv_cache_dtype"], "attention_backend": None}
        # Every backend needs as much cache, and that of this generation is in either build of vLLM.
        gpus = [gpu.model_copy(update={"capability": _CAPABLE_GPU.capability}) for gpu in machine.gpus]
        answer = self._ask_about("footprint", scheme, plain, machine.model_copy(update={"gpus": gpus}))
        self._note(f"the KV cache of {scheme.name}", answer)
        scheme.footprint = Footprint.model_validate(answer.facts) if answer.facts else None

    @contextlib.contextmanager
    def only_trying(self) -> Iterator[None]:
        """For checks of a remedy, whose gaps are not the plan's."""
        unchecked = dict(self.unchecked)
        try:
            yield
        finally:
            self.unchecked = unchecked

    def notes(self) -> list[str]:
        if self._inspector.absent:
            return [
                f"Not checked, as {self._inspector.absent}: vLLM has not seen the commands and checkpoints, nor the "
                "quantizers the recipes, nor lm-eval the tasks. Sizes come from tensors' headers or else from the "
                "config, and the KV cache is taken to be plain attention in every layer."
            ]
        by_reason: dict[str, list[str]] = {}
        for what, why in self.unchecked.items():
            by_reason.setdefault(why, []).append(what)
        return [
            f"Not checked, and so at best a guess: {', '.join(whats)}. The library raised {_sentence(why)}"
            for why, whats in by_reason.items()
        ]

    def _ask_about(self, question: str, scheme: Scheme, spec: ServerSpec, machine: Machine, **more: Any) -> Answer:
        own = machine.model_copy(update={"gpus": machine.gpus[: scheme.devices]})
        # A reasoning parser makes vLLM read the tokenizer, so an answer holds only while the same files are here.
        read = [scheme.source.revision, scheme.settings.files, sorted(scheme.source.missing_small_files())]
        asked = {"spec": spec.model_dump(include={"shared", "measuring"}) | {"folder": ""}} | more
        return self._inspector.ask(question, read, own, spec.shared.env, folder=str(scheme.source.folder), **asked)

    def _note(self, what: str, answer: Answer) -> None:
        if answer.unchecked:
            self.unchecked[what] = answer.unchecked


def _describe_usage(what: str, error: str) -> str:
    return f"vLLM refuses the {what}: {_sentence(error)} Check it against `{COMMAND} exec vllm serve --help=all`."


def _sentence(text: str) -> str:
    text = re.sub(r"(?<=capability: )(\d+)(\d)", r"\1.\2", text)
    return f"{text[:_LONGEST_REFUSAL].rstrip('. ')}."


def _refused(scheme: Scheme, refusal: str) -> Incompatibility:
    """vLLM's own words, with the settings to try that they point to."""
    tries: list[list[Change]] = []
    if re.search(r"kv.cache", refusal, re.IGNORECASE):
        tries.append(setting("kv_cache_dtype", "fp8_e4m3", "auto"))
    elif re.search(r"dtype|float\d\d", refusal):
        tries.append(setting("dtype", "bfloat16", "float16", "float32"))
    elif scheme.devices > 1 and re.search(r"divisible|parallel|partition|aligned", refusal):
        tries += [whole_experts(scheme), layouts(scheme, scheme.devices)]
    cause = find_cause(refusal)
    advice = cause.remedy if cause else "Choose another checkpoint or scheme, or other `engine_args`."
    return Incompatibility(f"vLLM refuses it: {_sentence(refusal)}", advice, tries)
