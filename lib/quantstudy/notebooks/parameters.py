"""A notebook's parameters: what its parameters cell sets, with papermill's values laid over them."""

import os
import re
import symtable
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from quantstudy import redaction
from quantstudy.config.fields import normal_key
from quantstudy.config.loader import check_study
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.paths import is_in_notebooks_folder

GIVEN_STUDY = "_given_study"  # the variable in which the `study` command hands over what it has read

_HEADING = re.compile(r"^\s*# Parameters of", re.MULTILINE)
_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # that the parameters cell comes with
_PAPERMILLS_HEADING = "# Parameters\n"
_MAY_HOLD_SECRETS = ("serve", "env", "engine_args", "schemes")


def study_from(namespace: dict[str, Any]) -> Study:
    """The study that the notebook was asked for."""
    if GIVEN_STUDY in namespace:
        return namespace[GIVEN_STUDY]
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
    """What the parameters cell set when it last ran, and papermill's cell after it. A misspelt name is refused."""
    _leave_notebook_folder()
    history = namespace["In"]
    last_run = max((number for number, cell in enumerate(history) if _HEADING.search(cell)), default=None)
    if last_run is None:
        raise BadInputError("Run the parameters cell first. It is known by a line that starts with `# Parameters of`.")
    later = history[last_run + 1 :]
    cells = [history[last_run], *(cell for cell in later if cell.startswith(_PAPERMILLS_HEADING))]
    names = [name for cell in cells for name in _assigned_in(cell) if not name.startswith("_")]
    if any(_may_bind(cell, names) for cell in later if cell not in cells):
        namespace = dict(namespace)  # a copy, in which the parameters get their values back
        exec("\n".join(cells), namespace)
    for name in names:
        is_written_as_yaml = any(re.search(rf"^{name}\s*:[^=\n]*$", cell, re.MULTILINE) for cell in cells)
        if normal_key(name) not in known or name not in namespace or is_written_as_yaml:
            raise BadInputError(_describe_stray(name, known))
    return {normal_key(name): namespace[name] for name in names}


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
    except SyntaxError as error:
        raise BadInputError(f"Line {error.lineno} of the parameters cell is not Python. Mend it, and run it.") from None
    return [symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() and not symbol.is_namespace()]


def _may_bind(cell: str, names: list[str]) -> bool:
    """Whether a cell could have given one of these names another value, also by a loop or an import."""
    try:
        symbols = symtable.symtable(cell, "cell", "exec").get_symbols()
    except SyntaxError:
        return False
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return "import *" in cell or not bound.isdisjoint(names)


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
    if is_in_notebooks_folder() and "JPY_SESSION_NAME" in os.environ:
        os.chdir("..")
