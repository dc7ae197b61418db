"""This module exports a measured variant as a folder that is ready to deploy, with a script and a model card."""

import json
import re
import shutil
import tempfile
import textwrap
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.cache import cache_folder, damaged_file, free_disk_bytes, mark_of
from quantstudy.errors import BadInputError, suggest, writing_in
from quantstudy.files import files_under, set_aside
from quantstudy.models.checkpoint import Checkpoint, find_checkpoint
from quantstudy.paths import COMMAND
from quantstudy.publishing.publish import write_shared_records
from quantstudy.redaction import references_in
from quantstudy.report.advice import Advice, describe_calibration
from quantstudy.report.deploying import deployed, needs_of, request_names, server_of
from quantstudy.report.tables import overview_table
from quantstudy.report.wording import as_markdown, markdown_table
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.recipes import RECIPE_FILE
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import Command
from quantstudy.units import format_bytes

Remake = Callable[[str], Path]

REMADE = (
    "These files are not known to be the very ones that were measured. They were made again from the same model, "
    "recipe and calibration text, and another machine or library can round differently."
)
ROTATED = "Its weights are rotated, so LoRA adapters and draft heads that were trained on the original do not fit it."
THROUGH_A_SUBCLASS = "transformers' own classes fail to load packed embeddings, and a subclass of them does not:"
_PACKAGE = resources.files("quantstudy")


def export_scheme(
    results: Results, name: str, folder: Path, mode: str | None = None, remake: Remake | None = None
) -> str:
    """Writes the checkpoint or, for a scheme that vLLM applies as it loads, its config. Returns what to do next.

    `remake` makes a scheme's checkpoint, if this machine lacks it.
    """
    key = _choose(results, name, mode)
    target = folder.expanduser().resolve()
    scheme = results.plan.scheme(key.scheme)
    deployment = server_of(results, key)
    needs = needs_of(results, key)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInputError(f"{folder} is not empty. Name a new folder.")
    env, command = deployed(results, key, ".", host=None)  # the script adds it
    for model in (scheme.source, results.plan.model):
        if str(model.folder) in command:
            require_unchanged(model)
    checkpoint = None if deployment.source else _find_checkpoint(results, key, remake)
    is_remade = bool(checkpoint and _differs_from_measured(results, key, checkpoint))
    with writing_in(folder, "Choose another folder."):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=target.parent) as scratch:
            partial = Path(scratch) / target.name
            (partial / "guard").mkdir(parents=True)
            if checkpoint:
                _copy_checkpoint(checkpoint, partial)
            if scheme.recipe:
                (partial / RECIPE_FILE).write_text(json.dumps(scheme.recipe, indent=1))
            shared = Results(write_shared_records(results, Path(scratch, ".records", "run"), with_names=False))
            (partial / "README.md").write_text(model_card(shared, key, is_remade), encoding="utf-8")
            (partial / "guard/require_key.py").write_bytes((_PACKAGE / "vllm_plugin/require_key.py").read_bytes())
            (partial / "serve.sh").write_text(_script(env, command))
            (partial / "serve.sh").chmod(0o755)
            partial.rename(target)
    variables = references_in([env, command])
    lines = [
        Advice(results).warning(key.scheme),
        f"vLLM loads {deployment.source} itself, so {folder} holds the settings and a model card."
        if deployment.source
        else f"The checkpoint is in {folder}, with a model card.",
        is_remade and REMADE,
        f"Under serve.sh, requests can name it {' or '.join(request_names(results, key))}.",
        "served_model_name" in deployment.deploying.flags and "Your own --served-model-name works too.",
        needs and f"It needs {needs}.",
        variables and f"The run does not store {', '.join(variables)}, so export each in your shell.",
        deployment.differences,
        f"Serve {key} to this machine with serve.sh there, whose heading says how to open it to others, or with:",
        deployed(results, key, str(folder)).in_shell(),
    ]
    return "\n".join(str(line) for line in lines if line)


def _script(env: dict[str, str], command: list[str]) -> str:
    """Returns serve.sh, which adds the host to the command."""
    parts = {
        "ENVIRONMENT": "\n".join(f"export {Command({name: value}, []).in_shell()}" for name, value in env.items()),
        "COMMAND": Command({}, command).in_shell(),
    }
    return re.sub(r"@([A-Z]+)@", lambda mark: parts[mark[1]], (_PACKAGE / "publishing/serve.sh").read_text())


def require_unchanged(model: Checkpoint) -> None:
    """Refuses a model in a folder whose files are not those that the study read."""
    if model.on_hub:
        return
    if find_checkpoint(str(model.folder), None, lambda _: model.shape).revision != model.revision:
        raise BadInputError(
            f"The files in {model.folder} have changed since the study, so its results do not vouch for them. "
            "Run the study again."
        )


def _differs_from_measured(results: Results, key: VariantKey, checkpoint: Path) -> bool:
    """Compares the checkpoint's digest with the run's. Earlier releases stored neither."""
    measured = results.quantized.get(key.scheme)
    mark = mark_of(checkpoint)
    return (measured.digest if measured else None) != (mark.digest if mark else None)


def _choose(results: Results, name: str, mode: str | None) -> VariantKey:
    """The variant to export: by default in the verdict's mode, or else the most optimized one that was measured."""
    name = name if name in results.schemes else name.lower()
    alike = [scheme.name for scheme in results.plan.schemes if scheme.weights.method == name]
    name = alike[0] if len(alike) == 1 and name not in results.schemes else name
    if name not in results.schemes:
        raise BadInputError(f"This run has no scheme `{name}`. {suggest(name, results.schemes)}")
    if why := results.plan.scheme(name).weights.reach.simulated_because:
        raise BadInputError(
            f"`{name}` was only judged, since {why}, and its checkpoint is as large as the model. "
            "docs/own-method.md says how to return codes that vLLM can serve."
        )
    keys = [key for key in results.measured if key.scheme == name and mode in (None, key.mode)]
    if not keys:
        raise BadInputError(
            f"`{name}` was not measured in {mode or 'any'} mode, so nothing vouches for it. See the report."
        )
    return next((pick.best for pick in results.decision.picks if pick.best and pick.best in keys), keys[-1])


def _find_checkpoint(results: Results, key: VariantKey, remake: Remake | None) -> Path:
    served = Path(server_of(results, key).folder)
    for folder in (served, cache_folder() / "checkpoints" / served.name):
        if folder.is_dir():
            if not (damaged := damaged_file(folder, reads_all=True)):
                return folder
            set_aside(folder, damaged)
    if not remake:
        raise BadInputError(
            f"The checkpoint {served.name} is not in this machine's cache. `{COMMAND} export` makes it."
        )
    return remake(key.scheme)


def _copy_checkpoint(source: Path, folder: Path) -> None:
    mark = mark_of(source)
    names = list(mark.files) if mark else [str(path.relative_to(source)) for path in files_under(source).values()]
    size = sum((source / name).stat().st_size for name in names)
    if size > free_disk_bytes(folder):
        raise BadInputError(f"The checkpoint needs {format_bytes(size)}, more than the disk has free. Choose another.")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)  # without its mode: safetensors writes for the owner alone


def model_card(results: Results, key: VariantKey, is_remade: bool) -> str:
    """The card of one variant. `results` are the run's shared records, which hold nothing private."""
    advice = Advice(results)
    scheme = results.plan.scheme(key.scheme)
    source = scheme.source
    model = source.source if source.on_hub else Path(source.source).name
    table = overview_table(results)
    table = table[table["scheme"].isin([results.reference, key.scheme])]
    needs = needs_of(results, key)
    warning = advice.warning(key.scheme)
    about = results.run.manifest
    paragraphs = [
        _front_matter(scheme),
        f"# {as_markdown(model)}, {as_markdown(key.scheme)}",
        as_markdown(f"This is {model} as {scheme.summary}. The original's licence applies."),
        f"> **{as_markdown(warning.replace('`', ''))}**" if warning else "",
        "## Serving it",
        "`./serve.sh` serves it to this machine alone. To open it to others, give it a key and a host:",
        "    VLLM_API_KEY=... ./serve.sh --host 0.0.0.0",
        "It runs this command, where a file or folder of the machine that measured it stands by its last name:",
        textwrap.indent(deployed(results, key, ".").in_shell(), "    "),
        as_markdown(f"It needs {needs}.") if needs else "",
        *_in_transformers(results, key),
        "## What was measured",
        as_markdown(
            f"quantstudy measured it on {about.created[:10]} with vLLM {about.provenance.packages.get('vllm', '')}, on "
            f"{results.machine.describe()}. Brackets are 95% intervals. " + advice.accuracy(key.scheme)
        ),
        REMADE if is_remade else "",
        markdown_table(table),
        "\n".join(as_markdown(f"- {workload.name}: {workload.describe()}") for workload in results.workloads),
        f"It was made with {scheme.weights.library}, by the recipe in `{RECIPE_FILE}`." if scheme.recipe else "",
        as_markdown(f"It was calibrated on {describe_calibration(scheme)}.") if scheme.calibration else "",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _in_transformers(results: Results, key: VariantKey) -> list[str]:
    """Says what differs from the original for those who load the checkpoint in transformers, or adapt it."""
    scheme, proof = results.plan.scheme(key.scheme), results.proof(key)
    paragraphs = [ROTATED] if scheme.weights.is_rotated else []
    if proof and any(layer.table == "embeddings" for layer in proof.layers):
        name = re.sub(r"\W", "", scheme.source.config["architectures"][0])
        lines = ["import transformers", f"class Model(transformers.{name}): pass", 'model = Model.from_pretrained(".")']
        paragraphs += [THROUGH_A_SUBCLASS, textwrap.indent("\n".join(lines), "    ")]
    return paragraphs


def _front_matter(scheme: Scheme) -> str:
    """Returns the hub's metadata, as JSON values, which YAML reads too."""
    fields: dict[str, object] = {"tags": ["vllm", "quantstudy"]}
    if scheme.source.on_hub:
        fields["base_model"] = scheme.source.source
    if scheme.source.on_hub and scheme.recipe:
        fields["base_model_relation"] = "quantized"
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items()), "---"])
