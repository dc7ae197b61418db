"""The command that serves a measured variant for real, as a page, a card and an export give it."""

import re
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.runs.plan import Deployment
from quantstudy.runs.records import VariantKey
from quantstudy.serving.command import WORKERS_ON_LOOPBACK
from quantstudy.vllm_plugin.routes import HOST


def deployment_of(results: Results, key: VariantKey) -> Deployment:
    deployment = results.plan.variant(key).deployment
    assert deployment  # a skipped variant has none
    proof = results.proof(key)
    if proof and proof.uses_plugin_kernel:
        needs = "quantstudy for its plugin on this processor: vLLM's own int4 kernels take AVX-512, and AMX for experts"
        return deployment.model_copy(update={"needs": needs})
    needs_plugin = results.plan.scheme(key.scheme).weights.packing.needs_plugin
    if results.machine.has_amx and key.mode == "eager" and not needs_plugin:
        plugin = "quantstudy for its plugin on this processor: eager, vLLM can use AMX before asking for it, and crash"
        return deployment.model_copy(update={"needs": ", and ".join(filter(None, [deployment.needs, plugin]))})
    return deployment


def served_names(results: Results, key: VariantKey) -> list[str]:
    """What requests call it: the original's name, so that no client has to change, and one with the scheme's."""
    model = results.plan.model
    original = [model.source] if model.on_hub else [model.source, model.folder.name]
    own = re.sub(r"[^\w.]+", "-", f"{Path(results.study.model).name}-{key.scheme}").strip("-.")
    return list(dict.fromkeys([*original, own]))


def deployed_server(results: Results, key: VariantKey, exported_to: str) -> tuple[dict[str, str], list[str]]:
    """Its variables and its command, which ends with the host."""
    variant = results.plan.variant(key)
    deployment = deployment_of(results, key)
    model = results.plan.model
    command = ["vllm", "serve", deployment.source or exported_to, *deployment.arguments]
    if (
        "--generation-config" in variant.command and "--generation-config" not in command
    ):  # as earlier releases measured
        command += ["--generation-config", "vllm"]
    if results.plan.scheme(key.scheme).source.revision != model.revision and "--tokenizer" not in command:
        # A given checkpoint was scored with the model's tokenizer and chat template, and not with its own.
        pinned = [model.source, "--tokenizer-revision", model.revision]
        command += ["--tokenizer", *(pinned if model.on_hub else [str(model.folder)])]
    names = [*served_names(results, key), command[2]]  # left alone, vLLM answers to what it was given
    command += ["--served-model-name", *dict.fromkeys(names), "--host", HOST]
    return WORKERS_ON_LOOPBACK | deployment.env, command
