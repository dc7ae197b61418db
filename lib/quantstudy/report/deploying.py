"""This module writes the commands that serve a measured variant for real, and that ask it what the study asked."""

import json
import re
import shlex
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.config.flags import as_words
from quantstudy.files import file_name
from quantstudy.paths import COMMAND
from quantstudy.processes import HOST
from quantstudy.redaction import shell_word
from quantstudy.runs.records import Scores, TaskScore, VariantKey
from quantstudy.schemes.server_spec import WORKERS_ON_LOOPBACK, Command, Place, ServerSpec, command_parts, serve_command

# A study takes these from the user's command under other keys, or they change no figure.
_ALWAYS_THEIRS = {
    *["model", "revision", "trust_remote_code", "tensor_parallel_size", "pipeline_parallel_size"],
    *["dtype", "VLLM_API_KEY", *WORKERS_ON_LOOPBACK],
}
_TASKS = "lm_eval/as_studied"
_EVERY_ADDRESS = ("", "0.0.0.0", "::")
_VLLM_PORT = 8000


def server_of(results: Results, key: VariantKey) -> ServerSpec:
    server = results.plan.variant(key).server
    assert server  # a skipped variant has none
    return server


def needs_of(results: Results, key: VariantKey) -> str:
    """Says what serving a variant takes beside vLLM."""
    needs = server_of(results, key).needs
    proof = results.proof(key)
    if proof and not results.machine.gpus and any(layer.table == "embeddings" for layer in proof.layers):
        return "quantstudy for its plugin on a CPU, where vLLM cannot look up quantized embeddings; on a GPU it can"
    if proof and proof.uses_plugin_kernel:
        return "quantstudy for its plugin on this processor: vLLM's own int4 kernels take AVX-512, and AMX for experts"
    if results.machine.has_amx and key.mode == "eager" and "plugin:" not in needs:
        plugin = "quantstudy for its plugin on this processor: eager, vLLM can use AMX before asking for it, and crash"
        return ", and ".join(filter(None, [needs, plugin]))
    return needs


def request_names(results: Results, key: VariantKey) -> tuple[str, ...]:
    """Names a variant for requests: as the original, so that no client has to change, and with its scheme."""
    model = results.plan.model
    original = [model.source] if model.on_hub else [model.source, model.folder.name]
    with_scheme = re.sub(r"[^\w.]+", "-", f"{Path(results.study.model).name}-{key.scheme}").strip("-.")
    return tuple(dict.fromkeys([*original, with_scheme]))


def deployed(results: Results, key: VariantKey, exported_to: str, host: str | None = HOST) -> Command:
    return serve_command(server_of(results, key), "deploy", _place(results, key, exported_to, host))


def serving_steps(results: Results, key: VariantKey) -> dict[str, str]:
    """Returns what a page says of serving a variant: its name, what it needs, and the commands as one text."""
    folder = export_folder(key)
    lines = []
    if not server_of(results, key).source:
        lines.append(shlex.join([COMMAND, "export", run_name(results), key.scheme, folder, "--mode", key.mode]))
    lines.append(deployed(results, key, folder).in_shell(COMMAND, "exec"))
    return {"name": str(key), "needs": needs_of(results, key), "text": "\n\n".join(lines)}  # apart, as long ones wrap


def measured(results: Results, key: VariantKey) -> str:
    """The command as it was measured, with the model by its name or its export, and not by its folder in a cache."""
    server = server_of(results, key)
    return serve_command(server, "measure", Place(server.source or export_folder(key))).in_shell()


def _place(results: Results, key: VariantKey, exported_to: str, host: str | None) -> Place:
    """Says where a variant is served. A user's command keeps its host and names. An export's script adds the host."""
    if not (results.study.from_serve and host):
        return Place(exported_to, request_names(results, key), host)
    server = server_of(results, key)
    needs_name = server.source != results.plan.model.where and "served_model_name" not in server.deploying.flags
    return Place(exported_to, (results.study.model,) * needs_name, keeps_host=True)


def export_folder(key: VariantKey) -> str:
    return f"./{file_name(key.scheme)}-{key.mode}"


def describe_change(results: Results, key: VariantKey) -> str:
    """Says how the pick's command differs from the user's, if the study was given one."""
    if not results.study.from_serve:
        return ""
    theirs = next(each for each in results.keys if each.scheme == results.plan.schemes[0].name)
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
    also = f" For the speed that was measured, also set {', '.join(pinned)}." if pinned else ""
    return advice[0].upper() + advice[1:] + also


def _parts(results: Results, key: VariantKey) -> dict[str, str]:
    """The model, each flag and each variable of the command to deploy, by name and as they are printed."""
    model, setup = command_parts(server_of(results, key), "deploy", _place(results, key, export_folder(key), HOST))
    flags = {name: " ".join(map(shell_word, as_words({name: value}))) for name, value in setup.flags.items()}
    return {"model": model} | flags | {name: f"{name}={shell_word(value)}" for name, value in setup.env.items()}


def run_name(results: Results) -> str:
    """Returns the run's folder, as a reader of its page would type it."""
    return results.run.manifest.published_as or f"{results.study.output_dir}/{results.run.folder.name}"


def lm_eval_commands(results: Results) -> dict[str, str]:
    """Returns the command for each scheme and task. A run of an earlier format has none."""
    return {
        f"{scores.key}: {task.task}": _lm_eval_command(results, scores, task, leaves)
        for scores in results.scores.values()
        for task in scores.tasks
        if not task.is_member and (leaves := _leaves(task, scores)) and all(leaf.version for leaf in leaves)
    }


def task_files(results: Results) -> dict[str, str]:
    """Returns lm-eval's YAML for each task that the study asks otherwise than lm-eval, by its path in the run."""
    return {
        f"{_TASKS}/{file_name(task.task)}/{file_name(leaf.task)}.yaml": (
            f"task: {json.dumps(leaf.task)}\nclass: !function quantstudy.accuracy.as_studied.AsStudied\n"
        )
        for scores in results.scores.values()
        for task in scores.tasks
        if task.metrics and not task.is_member and not _is_stock(results, task, _leaves(task, scores))
        for leaf in _leaves(task, scores)
    }


def _leaves(task: TaskScore, scores: Scores) -> list[TaskScore]:
    members = {item.rpartition("/")[0] for item in task.items}
    return [member for member in scores.tasks if member.task in members] or [task]


def _is_stock(results: Results, task: TaskScore, leaves: list[TaskScore]) -> bool:
    """Whether lm-eval asks the task as the study did, which draws examples item by item and cuts long documents."""
    entry = next(entry for entry in results.plan.tasks if entry.name == task.entry)
    is_changed = entry.config or results.study.task_dir or entry.max_gen_tokens
    return entry.is_from_lm_eval and not (is_changed or any(leaf.num_fewshot or leaf.in_windows for leaf in leaves))


def _lm_eval_command(results: Results, scores: Scores, task: TaskScore, leaves: list[TaskScore]) -> str:
    model = results.plan.model
    place = _place(results, scores.key, export_folder(scores.key), HOST)
    loaded, served = command_parts(server_of(results, scores.key), "deploy", place)
    host = served.flags.get("host", HOST)
    address = f"{HOST if host in _EVERY_ADDRESS else host}:{served.flags.get('port', _VLLM_PORT)}"
    model_args = {
        "model": served.flags.get("served_model_name", [loaded])[0],
        "base_url": f"http{'s' * ('ssl_certfile' in served.flags)}://{address}/v1/completions",
        "tokenizer": model.where,
        **({"revision": model.revision} if model.on_hub else {}),
        "max_length": scores.context_length + 2,  # lm-eval takes 2 off
        "add_bos_token": scores.add_bos,
        "num_concurrent": 8,
    }
    words = [COMMAND, "exec", "lm_eval", "--model", "local-completions", "--model_args", json.dumps(model_args)]
    if _is_stock(results, task, leaves):
        words[2:2] = ["env", "-C", results.study.data_dir] if results.study.data_dir else []
        words += ["--tasks", task.task, "--num_fewshot", "0"]
    else:
        words += ["--tasks", f"{run_name(results)}/{_TASKS}/{file_name(task.task)}"]
        words += ["--metadata", json.dumps({"run": run_name(results)})]
    words += ["--apply_chat_template", "--fewshot_as_multiturn"] if task.chat_template else []
    if any(len(leaf.items) != leaf.available for leaf in leaves):
        samples = {leaf.task: list(map(int, leaf.items)) for leaf in leaves}
        words += ["--samples", json.dumps(samples, separators=(",", ":"))]
    key = {"OPENAI_API_KEY": served.env["VLLM_API_KEY"]} if "VLLM_API_KEY" in served.env else {}
    return f"{Command(key, []).in_shell()} {shlex.join([*words, '--seed', str(results.study.seed)])}".lstrip()
