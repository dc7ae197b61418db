"""From a run to a folder that is ready to deploy."""

import json
import os
import shlex
import shutil
from pathlib import Path

from quantstudy.analysis.frames import Results
from quantstudy.analysis.verdict import decide
from quantstudy.cache import cache_folder, free_disk_bytes
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import COMMAND, notebook_path
from quantstudy.report.advice import advise
from quantstudy.report.sections import deployment_of
from quantstudy.runs.records import VariantKey
from quantstudy.units import format_bytes


def export_scheme(results: Results, name: str, folder: Path, mode: str | None = None) -> str:
    """Writes the checkpoint or, for a scheme that vLLM applies as it loads, its config. Returns what to do next."""
    key = _choose(results, name, mode)
    target = folder.expanduser().resolve()
    scheme = results.plan.scheme(key.scheme)
    deployment = deployment_of(results, key)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInputError(f"{folder} is not empty. Name a new folder.")
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if deployment.source:
            partial.mkdir(parents=True)
        else:
            _copy_checkpoint(results, key, partial)
        if scheme.recipe:
            (partial / "quantstudy-recipe.json").write_text(json.dumps(scheme.recipe, indent=1))
        (partial / "serve.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" || exit\n{deployment.command(".")} "$@"\n')
        (partial / "serve.sh").chmod(0o755)
        partial.rename(target)
    except OSError as error:
        raise BadInputError(f"Cannot write {folder}: {error.strerror or error}. Choose another folder.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if deployment.source:
        lines = [f"vLLM loads {deployment.source} itself, so {folder} holds the settings."]
    else:
        lines = [f"The checkpoint is in {folder}."]
    if deployment.needs:
        lines.append(f"It needs {deployment.needs}.")
    if deployment.differences:
        lines.append(deployment.differences)
    lines += [f"Serve {key} with serve.sh there, or with:", deployment.command(str(folder))]
    return "\n".join(lines)


def _choose(results: Results, name: str, mode: str | None) -> VariantKey:
    """The variant to export: by default in the verdict's mode, or else the most optimized one that was measured."""
    name = name if name in results.schemes else name.lower()
    if name not in results.schemes:
        raise BadInputError(f"This run has no scheme `{name}`. {suggest(name, results.schemes)}")
    keys = [key for key in results.measured if key.scheme == name and mode in (None, key.mode)]
    if not keys:
        raise BadInputError(
            f"`{name}` was not measured in {mode or 'any'} mode, so nothing vouches for it. See the report."
        )
    for advice in advise(results, decide(results, results.study.accuracy_budget)):
        if advice.serve and advice.serve in keys:
            return advice.serve
    return keys[-1]


def _copy_checkpoint(results: Results, key: VariantKey, folder: Path) -> None:
    served = Path(results.plan.variant(key).served_folder)
    cached = cache_folder() / "checkpoints" / served.name
    source = next((path for path in (served, cached) if path.is_dir()), None)
    if not source:
        again = [COMMAND, "exec", "papermill", str(notebook_path("quantize")), "out.ipynb", "-p", "study", "FILE"]
        raise BadInputError(
            f"The checkpoint {served.name} is not in this machine's cache. Export where the study ran, or make it "
            f"again: {shlex.join([*again, '-p', 'scheme', key.scheme])}"
        )
    size = sum(path.stat().st_size for path in source.iterdir())
    if size > free_disk_bytes(folder):
        raise BadInputError(f"The checkpoint needs {format_bytes(size)}, more than {folder.parent} has free.")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("quantizing-seconds.txt"))
