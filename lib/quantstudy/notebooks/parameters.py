"""A notebook's parameters, whether papermill injected them or a person edited the cell."""

import ast
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError

from quantstudy.config.fields import normal_key
from quantstudy.config.loader import Places, check_study, read_values
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import COPY_MARK, NOTEBOOKS


def notebook_parameters(namespace: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The values that the notebook's parameter cells set.

    papermill only warns of a misspelt name, so the cells themselves are read. They are found by their place: the
    notebook's own starts with `# Parameters`, and so does the one that papermill injects after it.
    """
    _leave_notebook_folder()
    names = [name for name in known if name in namespace and name in _assigned_in(namespace, last_only=False)]
    values = {name: namespace[name] for name in names}
    for name in _assigned_in(namespace, last_only=True):
        if normal_key(name) not in known:
            raise BadInputError(f"Unknown parameter `{name}`. {suggest(normal_key(name), known)}")
        values[normal_key(name)] = namespace[name]
    return values


def is_on(parameters: Mapping[str, Any], name: str) -> bool:
    """papermill passes `true` and `no` as text."""
    try:
        return TypeAdapter(bool).validate_python(parameters[name])
    except ValidationError:
        raise BadInputError(f"`{name}` is `{parameters[name]}`. Write True or False.") from None


def _assigned_in(namespace: Mapping[str, Any], last_only: bool) -> list[str]:
    history = [cell for cell in namespace["In"] if cell.strip()]
    # If someone removed the comment, the cell that ran just before this one is the best guess.
    cells = [cell for cell in history if cell.lstrip().startswith("# Parameters")] or history[-2:-1]
    is_injected = bool(cells) and cells[-1].startswith("# Parameters\n")
    return [
        target.id
        for cell in cells[-2 if is_injected and not last_only else -1 :]
        for statement in ast.parse(cell).body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name) and not target.id.startswith("_")
    ]


def _leave_notebook_folder() -> None:
    """JupyterLab starts in notebooks/ and papermill in the caller's folder; paths should mean the same in both."""
    if (Path.cwd() == NOTEBOOKS or Path(COPY_MARK).exists()) and "JPY_SESSION_NAME" in os.environ:
        os.chdir("..")


def study_from(namespace: Mapping[str, Any]) -> Study:
    """papermill reads its files as YAML 1.1, and lets a repeated key win, so they are read again here."""
    injected = {normal_key(name): namespace[name] for name in _assigned_in(namespace, last_only=True)}
    places: Places = {}
    reread: dict[str, Any] = {}
    for path in _files_given_to_papermill():
        from papermill.iorw import read_yaml_file

        values, its_places = read_values(path)
        check_study(
            {"model": "any"} | {key: value for key, value in values.items() if normal_key(key) != "model"}, its_places
        )
        places |= its_places
        as_papermill_read = read_yaml_file(str(path))
        # A key that -p or -y set again keeps that value.
        reread |= {
            normal_key(key): value
            for key, value in values.items()
            if injected.get(normal_key(key)) == as_papermill_read.get(key)
        }
    return check_study(notebook_parameters(namespace, Study.model_fields) | reread, places)


def _files_given_to_papermill() -> list[Path]:
    words = psutil.Process(os.getppid()).cmdline()
    if "papermill" not in [Path(word).name for word in words[:3]]:
        return []
    paths = [Path(path) for flag, path in itertools.pairwise(words) if flag in ("-f", "--parameters_file")]
    return [path for path in paths if path.is_file()]


def study_overrides(namespace: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The study's parameters that were set in a stage's notebook, beside the stage's `own`."""
    values = notebook_parameters(namespace, [*own, *Study.model_fields])
    return {name: value for name, value in values.items() if name not in own and (name, value) != ("model", None)}
