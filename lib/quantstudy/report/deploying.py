"""The command that serves a measured variant for real, as a page, a card and an export give it."""

import re
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.config.flags import as_words
from quantstudy.files import file_name
from quantstudy.processes import HOST
from quantstudy.redaction import shell_word
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.server_spec import WORKERS_ON_LOOPBACK, Command, Place, ServerSpec, command_parts, serve_command

# A user's own command says these in other keys of a study, or they change no figure.
_ALWAYS_THEIRS = {
    *["model", "revision", "trust_remote_code", "tensor_parallel_size", "pipeline_parallel_size"],
    *["dtype", "VLLM_API_KEY", *WORKERS_ON_LOOPBACK],
}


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
    return serve_command(server_of(results, key), "deploy", _place(results, key, exported_to, host))


def _place(results: Results, key: VariantKey, exported_to: str, host: str | None) -> Place:
    """A user's own command keeps its host and its names. An export's script, which passes no `host`, adds its own."""
    if not (results.study.from_serve and host):
        return Place(exported_to, served_names(results, key), host)
    server = server_of(results, key)
    needs_name = server.source != results.plan.model.where and "served_model_name" not in server.deploying.flags
    return Place(exported_to, (results.study.model,) * needs_name, keeps_host=True)


def export_folder(key: VariantKey) -> str:
    return f"./{file_name(key.scheme)}-{key.mode}"


def describe_change(results: Results, key: VariantKey) -> str:
    """How the pick's command differs from the user's own, if the study was given one."""
    if not results.study.from_serve:
        return ""
    theirs = next(own for own in results.keys if own.scheme == results.plan.schemes[0].name)
    if not results.plan.variant(theirs).server:
        return "It cannot run here as it is."
    before, after = _parts(results, theirs), _parts(results, key)
    changes = [f"remove `{text}`" for name, text in before.items() if name not in after]
    changes += [
        f"replace `{before[name]}` with `{text}`" if name in before else f"add `{text}`"
        for name, text in after.items()
        if before.get(name) != text
    ]
    advice = f"{'; '.join(changes)}." if changes else "keep it."
    study = results.study
    given = {*study.engine_args, *study.env, *study.from_serve["flags"], *study.from_serve["env"], *_ALWAYS_THEIRS}
    pinned = [f"`{text}`" for name, text in before.items() if name not in given and after.get(name) == text]
    return advice[0].upper() + advice[1:] + f" It was measured with {', '.join(pinned)} too." * bool(pinned)


def _parts(results: Results, key: VariantKey) -> dict[str, str]:
    """The model, each flag and each variable of the command to deploy, by name and as they are printed."""
    model, setup = command_parts(server_of(results, key), "deploy", _place(results, key, export_folder(key), HOST))
    flags = {name: " ".join(map(shell_word, as_words({name: value}))) for name, value in setup.flags.items()}
    return {"model": model} | flags | {name: f"{name}={shell_word(value)}" for name, value in setup.env.items()}


def run_name(results: Results) -> str:
    """Its folder, as its reader would type it."""
    return results.run.manifest.published_as or f"{results.study.output_dir}/{results.run.folder.name}"
