"""From a run to a folder that is ready to deploy."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import Verdict, decide
from quantstudy.cache import cache_folder, free_disk_bytes
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import COMMAND
from quantstudy.report.advice import advise
from quantstudy.report.model_card import budget_warning, model_card
from quantstudy.report.sections import deployment_of, served_name
from quantstudy.runs.records import VariantKey
from quantstudy.schemes.recipes import RECIPE_FILE
from quantstudy.units import format_bytes

Remake = Callable[[str], Path]


def export_scheme(
    results: Results, name: str, folder: Path, mode: str | None = None, remake: Remake | None = None
) -> str:
    """Writes the checkpoint or, for a scheme that vLLM applies as it loads, its config. Returns what to do next.

    `remake` makes a scheme's checkpoint, if this machine lacks it.
    """
    verdict = decide(results, results.study.accuracy_budget)
    key = _choose(results, verdict, name, mode)
    target = folder.expanduser().resolve()
    scheme = results.plan.scheme(key.scheme)
    deployment = deployment_of(results, key)
    name_served = served_name(results, key)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInputError(f"{folder} is not empty. Name a new folder.")
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if deployment.source:
            partial.mkdir(parents=True)
        else:
            _copy_checkpoint(_find_checkpoint(results, key, remake), partial)
        if scheme.recipe:
            (partial / RECIPE_FILE).write_text(json.dumps(scheme.recipe, indent=1))
        command = deployment.command(".", name_served)
        (partial / "README.md").write_text(model_card(results, verdict, key, command), encoding="utf-8")
        (partial / "serve.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" || exit\n{command} "$@"\n')
        (partial / "serve.sh").chmod(0o755)
        partial.rename(target)
    except OSError as error:
        raise BadInputError(f"Cannot write {folder}: {error.strerror or error}. Choose another folder.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if deployment.source:
        lines = [f"vLLM loads {deployment.source} itself, so {folder} holds the settings and a model card."]
    else:
        lines = [f"The checkpoint is in {folder}, with a model card. Requests name it {name_served}."]
    if warning := budget_warning(results, verdict, key.scheme):
        lines.insert(0, warning)
    if deployment.needs:
        lines.append(f"It needs {deployment.needs}.")
    if deployment.differences:
        lines.append(deployment.differences)
    lines += [f"Serve {key} with serve.sh there, or with:", deployment.command(str(folder), name_served)]
    return "\n".join(lines)


def _choose(results: Results, verdict: Verdict, name: str, mode: str | None) -> VariantKey:
    """The variant to export: by default in the verdict's mode, or else the most optimized one that was measured."""
    name = name if name in results.schemes else name.lower()
    if name not in results.schemes:
        raise BadInputError(f"This run has no scheme `{name}`. {suggest(name, results.schemes)}")
    keys = [key for key in results.measured if key.scheme == name and mode in (None, key.mode)]
    if not keys:
        raise BadInputError(
            f"`{name}` was not measured in {mode or 'any'} mode, so nothing vouches for it. See the report."
        )
    for advice in advise(results, verdict):
        if advice.serve and advice.serve in keys:
            return advice.serve
    return keys[-1]


def _find_checkpoint(results: Results, key: VariantKey, remake: Remake | None) -> Path:
    served = Path(results.plan.variant(key).served_folder)
    for folder in (served, cache_folder() / "checkpoints" / served.name):
        if folder.is_dir():
            return folder
    if not remake:
        raise BadInputError(
            f"The checkpoint {served.name} is not in this machine's cache. `{COMMAND} export` makes it."
        )
    return remake(key.scheme)


def _copy_checkpoint(source: Path, folder: Path) -> None:
    size = sum(path.stat().st_size for path in source.iterdir())
    if size > free_disk_bytes(folder):
        raise BadInputError(f"The checkpoint needs {format_bytes(size)}, more than {folder.parent} has free.")
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.name != "quantizing-seconds.txt":
            shutil.copyfile(path, folder / path.name)  # without its mode: safetensors writes for the owner alone
