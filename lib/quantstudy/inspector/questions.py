"""The inspector is the process that answers a plan's questions. `answer` calls the function of a question's name.

Modules that import vLLM are imported late, as the platform must be chosen first.
"""

import contextlib
import functools
import json
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from pydantic import ValidationError

from quantstudy.data.lm_eval_tasks import task_manager
from quantstudy.hardware import Gpu
from quantstudy.inspector import meta_model
from quantstudy.inspector.meta_model import RefusalError
from quantstudy.models.checkpoint import MISTRAL_STEM, WEIGHT_SUFFIXES, ModelFiles, Tensor, format_of
from quantstudy.models.shape import Shape, renamed_by_vllm
from quantstudy.processes.child import collect_garbage_rarely, serve_calls
from quantstudy.redaction import scrub
from quantstudy.schemes.catalogue import library_of
from quantstudy.schemes.own_code import own_frames, references_in
from quantstudy.schemes.scheme import Weights
from quantstudy.schemes.server_spec import Place, ServerSpec, Setup, serve_command
from quantstudy.schemes.torchao import config_of, is_by_layer, served_config
from quantstudy.vllm_plugin import dry_run, other_apis, pretended_gpu

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# What a pretended GPU lacks, where a real one would not.
_ABOUT_KERNELS = ("kernel", "backend")


def _message(problem: Any) -> str:
    """Words one of pydantic's errors. Some of vLLM's have a logger's arguments, which were never filled in."""
    template, *values = getattr(problem.get("ctx", {}).get("error"), "args", None) or [problem["msg"]]
    text = str(template).replace("%s", str(values[0]), 1) if values else str(template)
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {text}" if place else text


@contextlib.contextmanager
def _judged() -> Iterator[None]:
    """Turns the errors by which a library says no into a refusal."""
    try:
        yield
    except ValidationError as error:
        raise RefusalError("; ".join(map(_message, error.errors()))) from error
    except Exception as error:
        if not isinstance(error, ValueError | NotImplementedError) and type(error).__module__ != "vllm.exceptions":
            raise
        raise RefusalError(str(error)) from error


@contextlib.contextmanager
def _with_quantization(folder: str, quantization: dict[str, Any] | None) -> Iterator[str]:
    """A folder with the model's small files and no weights, whose config has this quantization or none."""
    with tempfile.TemporaryDirectory() as copy:
        for path in Path(folder).iterdir():
            if path.name not in ("config.json", "hf_quant_config.json") and not path.name.endswith(WEIGHT_SUFFIXES):
                Path(copy, path.name).symlink_to(path)
        config = json.loads(Path(folder, "config.json").read_bytes())
        for section in (config, config.get("text_config") or {}):
            for key in _QUANTIZATION_KEYS:
                section.pop(key, None)
        if quantization:
            config["quantization_config"] = quantization
        Path(copy, "config.json").write_text(json.dumps(config))
        yield copy


def _config_of(server: ServerSpec, folder: str) -> Any:
    return dry_run.engine_config(serve_command(server, "measure", Place(folder)).words)


def _plain_config(folder: str, trust_remote_code: bool) -> Any:
    flags = {"enforce_eager": True, "language_model_only": True, "trust_remote_code": trust_remote_code}
    return _config_of(ServerSpec(folder=folder, shared=Setup(flags=flags)), folder)


def flags(words: list[str], from_study: bool) -> dict[str, Any]:
    with _judged():
        return json.loads(json.dumps(dry_run.given_flags(words, from_study)))  # without vLLM's enums


def _models(folder: str, trust_remote_code: bool) -> tuple[Any, Any, Any]:
    """Builds the unquantized model on the meta device: vLLM's config, vLLM's model or None, and transformers' model."""
    return _built_once(folder, trust_remote_code, Path(folder, "config.json").read_bytes())


@functools.lru_cache(maxsize=4)
def _built_once(folder: str, trust_remote_code: bool, config_file: bytes) -> tuple[Any, Any, Any]:
    from quantstudy.vllm_plugin import meta_engine

    with _with_quantization(folder, None) as plain:
        config = _plain_config(plain, trust_remote_code)
        served = None
        with _logged():
            config.quant_config = meta_engine.NoQuantization()
            served = meta_engine.build_model(config)
        with meta_engine.as_first_worker(config):  # vLLM may have wrapped transformers' class, which then needs this
            return config, served, meta_model.as_transformers_builds_it(Path(plain), trust_remote_code)


def shape(folder: str, trust_remote_code: bool) -> dict[str, Any]:
    """The unquantized model's `Shape`: its dimensions by vLLM, and its parameters by transformers."""
    from quantstudy.vllm_plugin import meta_engine

    with _judged():
        config, served, empty = _models(folder, trust_remote_code)
    model = config.model_config
    found = Shape(
        model_type=model.hf_text_config.model_type,
        layers=model.get_total_num_hidden_layers(),
        hidden_size=model.get_hidden_size(),
        heads=model.model_arch_config.total_num_attention_heads,
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        head_size=model.get_head_size(),
        vocabulary=model.get_vocab_size(),
        max_context=model.max_model_len,
        fused=getattr(served, "packed_modules_mapping", {}),
        quantizable_tables=meta_model.plain_tables(empty, config.quant_config.tables) if served else [],
        is_multimodal=model.is_multimodal_model,
        has_latent_attention=model.use_mla,
        **meta_model.sizes_of(empty, meta_engine.never_quantized(served) if served else set()),
    )
    found.renamed = renamed_by_vllm(found, list(meta_engine.linear_layers(served))) if served else {}
    return found.model_dump()


def files(checkpoint: dict[str, Any], tensors: list[Any], trust_remote_code: bool) -> list[str]:
    """Refuses files that are not the model of their config. Returns the layers that torchao has quantized in them."""
    from quantstudy.vllm_plugin import meta_engine

    source = ModelFiles.model_validate(checkpoint)
    headers = [Tensor(*row) for row in tensors]
    for name in source.weight_files:
        if name.endswith(".bin") and (source.folder / name).exists():
            headers += meta_model.tensors_in_bin(source.folder / name)
    config, served, empty = _models(str(source.folder), trust_remote_code)
    if config.model_config.runner_type != "generate":
        architecture = config.model_config.architectures[0]
        raise RefusalError(f"It is a {architecture}, which does not generate. Name a causal language model.")
    if not headers:
        return []
    meta_model.check_headers(source, headers)
    weights = meta_model.on_meta_device(headers)
    if not headers[0].file.startswith(MISTRAL_STEM):  # only vLLM knows the names in those
        with meta_engine.as_first_worker(config):
            meta_model.check_loading(empty, weights, bool(source.quantization))
    if source.quantization and format_of(source.quantization) in meta_model.WITH_OWN_LOADERS:
        return meta_model.torchao_layers(headers)
    fault = None
    with _logged():
        if source.quantization:
            with _with_quantization(str(source.folder), source.quantization) as folder:
                config = _plain_config(folder, trust_remote_code)
            served = meta_engine.build_model(config)
        fault = served and meta_engine.fault_in_loading(served, config, weights)
    if fault:
        raise RefusalError(f"{fault} {meta_model.SAVE_AGAIN}")
    return []


def tokenizer(checkpoint: dict[str, Any], rows: int, trust_remote_code: bool) -> None:
    """Refuses a tokenizer that is missing, or that gives tokens which embeddings of so many rows lack."""
    meta_model.check_tokenizer(ModelFiles.model_validate(checkpoint).folder, trust_remote_code, rows)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    """For a part of an answer that may be left out."""
    try:
        yield
    except Exception:
        _log_error()


def _log_error() -> None:
    print(scrub(traceback.format_exc()))  # the log's filter lacks the secrets that became known after it started


def recipe(weights: dict[str, Any], tensor_parallel: int) -> dict[str, Any]:
    """The `Reach` of a recipe, as the class of its library finds it."""
    asked = Weights.model_validate(weights)
    with contextlib.nullcontext() if references_in(asked.recipe) else _judged():  # a user's error needs its traceback
        return library_of(asked).reach(asked).model_dump(mode="json")


def torchao(weights: dict[str, Any], tensor_parallel: int) -> dict[str, Any]:
    """The `Reach` of a torchao config or checkpoint."""
    from quantstudy.inspector import torchao_trial

    asked = Weights.model_validate(weights)
    config = config_of(asked)
    assert config
    with _judged():
        torchao_trial.read_config(config)
        reach = torchao_trial.reach_of(asked, tensor_parallel)
        if asked.load == "checkpoint":
            reach.config = library_of(asked).saving_config(asked).to_dict()
        if asked.source.quantization or is_by_layer(config):
            saved = asked.source.quantization or reach.config
            quantization = saved or {"quant_type": {"default": served_config(asked)}}
            _, served, _ = _models(str(asked.source.folder), asked.trust_remote_code)
            if served:
                torchao_trial.check_names(served, quantization, asked)
    return reach.model_dump(mode="json")


def server(
    spec: dict[str, Any], folder: str, quantization: dict[str, Any] | None = None, builds: bool = False
) -> dict[str, Any]:
    """How vLLM resolves a command, on a checkpoint that has or will have this quantization.

    With `builds`, the model's layers are made too, and judge what they are given.
    """
    with _with_quantization(folder, quantization) if quantization else contextlib.nullcontext(folder) as folder:
        try:
            with _judged():
                config = _config_of(ServerSpec.model_validate(spec), folder)
        except RefusalError as refusal:
            if isinstance(refusal.__cause__, dry_run.UsageError):
                return {"usage_error": scrub(str(refusal))}
            raise
        by_bits = _build_layers(config) if builds else None
    has_graphs = bool(pretended_gpu.gpus) and config.compilation_config.cudagraph_mode.name != "NONE"
    uncompiled_mode = "graphs" if has_graphs else "eager"
    return {
        "mode": "compiled" if config.compilation_config.mode else uncompiled_mode,
        "has_graphs": has_graphs,
        "context": config.model_config.max_model_len,
        "kv_cache_dtype": config.cache_config.cache_dtype,  # which the layers may have changed
        "parameters_by_bits": by_bits,
    }


def _build_layers(config: Any) -> dict[float, int] | None:
    """Builds vLLM's layers, and counts their parameters by bits.

    A layer refuses with a ValueError, or for lack of a kernel. Other errors can come of the meta device, and give None.
    """
    from quantstudy.vllm_plugin import layers, meta_engine

    try:
        return layers.parameters_by_bits(meta_engine.build_model(config))
    except Exception as error:
        is_about_kernels = any(word in str(error).lower() for word in _ABOUT_KERNELS)
        is_judgement = isinstance(error, ValueError) or "MoE backend" in str(error)
        if is_judgement and not (pretended_gpu.gpus and is_about_kernels):
            raise RefusalError(str(error)) from error
        _log_error()
        return None


def footprint(spec: dict[str, Any], folder: str) -> dict[str, Any]:
    """What a device holds of the model, which the command must not quantize."""
    from quantstudy.vllm_plugin import meta_engine

    with _with_quantization(folder, None) as plain:
        config = _config_of(ServerSpec.model_validate(spec), plain)
        return meta_engine.footprint_of(meta_engine.build_model(config), config).model_dump()


def tasks(task_dir: str | None) -> list[str]:
    return task_manager(include_path=task_dir).all_tasks


def chat_requests(requests: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any] | None]:
    return [other_apis.converted(api, body) for api, body in requests]


def answer(question: str, arguments: dict[str, Any], env: dict[str, str], gpus: list[Gpu], folder: Path) -> Any:
    """Answers a question as if on these GPUs, with these variables and in this working folder."""
    os.chdir(folder)
    if gpus and not pretended_gpu.gpus:
        pretended_gpu.install()
    pretended_gpu.choose(gpus)
    with mock.patch.dict(os.environ, env):  # vLLM also sets variables, which must not reach the next question
        try:
            return {"facts": globals()[question](**arguments)}
        except RefusalError as refusal:
            if question != "flags":  # whose words may hold a secret that is not yet known as one
                _log_error()
            return {"refusal": " ".join(scrub(str(refusal)).split())}
        except Exception as error:
            _log_error()
            may_pass = isinstance(error, OSError | ImportError | MemoryError)  # so it is asked again the next time
            message = " ".join(scrub(f"{type(error).__name__}: {error}").split())[:300]
            if frames := own_frames(traceback.format_exc()):
                return {"error": f"Traceback (most recent call last):\n{scrub(frames)}\n{message}", "may_pass": True}
            return {"error": message, "may_pass": may_pass}


if __name__ == "__main__":
    collect_garbage_rarely()
    logging.captureWarnings(True)
    serve_calls(sys.modules[__name__], passed_on=())
