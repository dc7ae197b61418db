"""A notebook's parameters: the variables that its parameters cell, papermill or the cells after them have set."""

import os
import re
import symtable
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from quantstudy import redaction
from quantstudy.config.fields import normal_key
from quantstudy.config.loader import check_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import COPY_MARK, NOTEBOOKS

_OWN_HEADING = re.compile(r"^\s*# Parameters of", re.MULTILINE)
_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # that the parameters cell comes with
_PAPERMILLS_HEADING = "# Parameters\n"
_MAY_HOLD_SECRETS = ("serve", "env", "engine_args", "schemes")


def study_from(namespace: dict[str, Any]) -> Study:
    """The study that the notebook was asked for."""
    values = notebook_parameters(namespace, Study.model_fields)
    if values.get("serve") and values.get("model") == _EXAMPLE_MODEL:
        del values["model"]
    study = check_study(values)
    _refuse_saved_secrets(study, namespace)
    return study


def study_overrides(namespace: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The study's parameters that were set in a stage's notebook, beside the stage's `own`."""
    values = notebook_parameters(namespace, [*own, *Study.model_fields])
    if settings := {name: values[name] for name in _MAY_HOLD_SECRETS if values.get(name)}:
        _refuse_saved_secrets(check_study(settings if "serve" in settings else settings | {"model": "any"}), namespace)
    return {name: value for name, value in values.items() if name not in own and (name, value) != ("model", None)}


def notebook_parameters(namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The present values of those that were assigned since the parameters cell last ran.

    So a line that was removed from that cell counts no longer. A misspelt name, of which papermill warns, is refused.
    """
    _leave_notebook_folder()
    cells = namespace["In"]
    first = max((number for number, cell in enumerate(cells) if _OWN_HEADING.search(cell)), default=0)
    values = {}
    for cell in cells[first:]:
        holds_only_parameters = _OWN_HEADING.search(cell) or cell.startswith(_PAPERMILLS_HEADING)
        for name in _assigned_in(cell):
            key = normal_key(name) if holds_only_parameters else name
            is_yaml = holds_only_parameters and re.search(rf"^{name}\s*:[^=\n]*$", cell, re.MULTILINE)
            if key in known and name in namespace and not is_yaml:
                values[key] = namespace[name]
            elif holds_only_parameters and not name.startswith("_"):
                raise BadInputError(_describe_stray(name, known))
    return values


def _refuse_saved_secrets(study: Study, namespace: dict[str, Any]) -> None:
    """papermill writes its parameters into the output notebook, from where nothing here can take a secret out."""
    injected = "".join(cell for cell in namespace["In"] if cell.startswith(_PAPERMILLS_HEADING))
    for name in redaction.references_in(study.model_dump()):
        without_it = redaction.scrubber({name: redaction.value_of(name) or ""})(injected)
        if without_it != injected and name not in redaction.references_in(injected):
            raise BadInputError(
                f"The value of {name} may be secret, and papermill has saved it in the output notebook. Delete that "
                f"notebook, write `${{{name}}}` in place of the value, and export {name} in your shell."
            )


def _assigned_in(cell: str) -> list[str]:
    """The variables that a cell sets, also by mistake as in `limit: 48`, but not within a function or comprehension."""
    try:
        table = symtable.symtable(cell, "cell", "exec")
    except SyntaxError:
        return []
    return [symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() and not symbol.is_namespace()]


def _describe_stray(name: str, known: Collection[str]) -> str:
    if normal_key(name) in known:
        return f"`{name}` has no value, since a cell is Python. Write `{name} = ...`, and run that cell again."
    return f"Unknown parameter `{name}`. {suggest(normal_key(name), known)} Start a variable of your own with `_`."


def is_on(parameters: Mapping[str, Any], name: str) -> bool:
    """Whether a switch is on. papermill passes `true` and `no` as text."""
    try:
        return TypeAdapter(bool).validate_python(parameters[name])
    except ValidationError:
        raise BadInputError(f"`{name}` is `{parameters[name]}`. Write True or False.") from None


def _leave_notebook_folder() -> None:
    """Moves from notebooks/, where JupyterLab starts, to the project's folder, so that paths mean the same anywhere."""
    if (Path.cwd() == NOTEBOOKS or Path(COPY_MARK).exists()) and "JPY_SESSION_NAME" in os.environ:
        os.chdir("..")
