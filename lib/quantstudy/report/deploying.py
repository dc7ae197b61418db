"""The command that serves a measured variant for real, as a page, a card and an export give it."""

import re
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.processes import HOST
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.server_spec import Command, Place, ServerSpec, serve_command


def server_of(results: Results, key: VariantKey) -> ServerSpec:
    server = results.plan.variant(key).server
    assert server  # a skipped variant has none
    return server


def needs_of(results: Results, key: VariantKey) -> str:
    """What serving it takes beside vLLM."""
    needs = server_of(results, key).needs
    proof = results.proof(key)
    if proof and proof.uses_plugin_kernel:
        return "quantstudy for its plugin on this processor: vLLM's own int4 kernels take AVX-512, and AMX for experts"
    if results.machine.has_amx and key.mode == "eager" and "plugin:" not in needs:
        plugin = "quantstudy for its plugin on this processor: eager, vLLM can use AMX before asking for it, and crash"
        return ", and ".join(filter(None, [needs, plugin]))
    return needs


def served_names(results: Results, key: VariantKey) -> tuple[str, ...]:
    """What requests call it: the original's name, so that no client has to change, and one with the scheme's."""
    model = results.plan.model
    original = [model.source] if model.on_hub else [model.source, model.folder.name]
    own = re.sub(r"[^\w.]+", "-", f"{Path(results.study.model).name}-{key.scheme}").strip("-.")
    return tuple(dict.fromkeys([*original, own]))


def deployed(results: Results, key: VariantKey, exported_to: str, host: str | None = HOST) -> Command:
    return serve_command(server_of(results, key), "deploy", Place(exported_to, served_names(results, key), host))


def run_name(results: Results) -> str:
    """Its folder, as its reader would type it."""
    return results.run.manifest.published_as or f"{results.study.output_dir}/{results.run.folder.name}"
