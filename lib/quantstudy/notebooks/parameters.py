"""A notebook's parameters, whether the runner gave them, papermill injected them or a person edited the cell."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from pydantic import TypeAdapter, ValidationError

from quantstudy.config.fields import normal_key
from quantstudy.config.loader import Places, check_study, read_values
from quantstudy.config.study import Study
from quantstudy.config.yaml_reader import parse_yaml, plain, spelt
from quantstudy.errors import BadInputError, suggest
from quantstudy.notebooks.cells import INJECTED_HEADING, read_cells
from quantstudy.notebooks.open_notebook import watch_cells
from quantstudy.paths import COPY_MARK, NOTEBOOKS

FROM_RUNNER = "_from_runner"  # injected beside parameters that are complete, so that no cell adds to them


class _Given(NamedTuple):
    """The parameters that came from outside the notebook."""

    values: dict[str, Any]
    places: Places
    is_complete: bool  # if so, the notebook's own cells do not count


def study_from(namespace: dict[str, Any]) -> Study:
    """The study that the notebook was asked for: a whole one from outside, or its cell with any overrides."""
    given = _given(namespace, Study.model_fields)
    if given.is_complete:
        return check_study(given.values, given.places)
    return check_study(read_cells(namespace, Study.model_fields, "model") | given.values, given.places)


def study_overrides(namespace: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The study's parameters that were set in a stage's notebook, beside the stage's `own`."""
    known = [*own, *Study.model_fields]
    values = _given(namespace, known).values
    if FROM_RUNNER not in namespace:
        values = read_cells(namespace, known, required=known[0]) | values
    # A stage reads its own parameters as variables, which a cell after the injected one may have changed.
    namespace.update({name: plain(values[name]) for name in own if name in values})
    if values.get("model") is None:
        values.pop("model", None)
    return {name: value for name, value in values.items() if name not in own}


def notebook_parameters(namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The values of a notebook's parameters. The first of `known` is one that its parameters cell always sets."""
    watch_cells()
    given = _given(namespace, known)
    if FROM_RUNNER in namespace:
        in_cells = {name: namespace[name] for name in known if name in namespace}
    else:
        in_cells = read_cells(namespace, known, required=next(iter(known)))
    return {name: plain(value) for name, value in (in_cells | given.values).items()}


def is_on(parameters: Mapping[str, Any], name: str) -> bool:
    """Whether a switch is on. papermill passes `true` and `no` as text."""
    try:
        return TypeAdapter(bool).validate_python(parameters[name])
    except ValidationError:
        raise BadInputError(f"`{name}` is `{parameters[name]}`. Write True or False.") from None


def _given(namespace: dict[str, Any], known: Collection[str]) -> _Given:
    """What the runner or the papermill command passed. papermill only warns of a misspelt name, so this refuses it."""
    if FROM_RUNNER in namespace:
        return _Given(_injected(namespace, holding=FROM_RUNNER), {}, is_complete=True)
    _leave_notebook_folder()
    options = _papermill_options()
    if not options:
        return _Given({}, {}, is_complete=False)
    given = _as_typed(_injected(namespace), options)
    for name in given.values:
        if name not in known:
            place = given.places.get((name,))
            problem = f"{place}: unknown key" if place else "Unknown parameter"
            raise BadInputError(f"{problem} `{name}`. {suggest(name, known)}")
    return given


def _injected(namespace: dict[str, Any], holding: str = "") -> dict[str, Any]:
    """The values in the cell that papermill added, which later cells cannot have changed."""
    sources = [source for source in namespace["In"] if source.startswith(INJECTED_HEADING) and holding in source]
    variables: dict[str, Any] = {}
    if sources:
        exec(sources[-1], variables)  # the kernel has run this already, and it holds only literals
    return {normal_key(name): value for name, value in variables.items() if not name.startswith("_")}


def _papermill_options() -> dict[str, Any]:
    """The options that pass parameters, if the papermill command started this kernel and was given any."""
    words = psutil.Process(os.getppid()).cmdline()
    programs = [Path(word).name for word in words[:3]]
    if "papermill" not in programs:
        return {}
    from papermill.cli import papermill

    arguments = words[programs.index("papermill") + 1 :]
    options = papermill.make_context("papermill", arguments, resilient_parsing=True).params
    return {name: value for name, value in options.items() if name.startswith("parameters") and value}


def _as_typed(injected: dict[str, Any], options: dict[str, Any]) -> _Given:
    """Reads papermill's -f, -y and -p again, since it takes YAML 1.1, lets a repeated key win and makes 1.10 into 1.1.

    A file that names a model is a whole study.
    """
    from papermill.iorw import read_yaml_file

    values = dict(injected)
    places: Places = {}
    in_files: set[str] = set()
    files = [Path(name) for name in options.get("parameters_file", ())]
    for path in filter(Path.is_file, files):  # a pipe or a URL stays as papermill read it
        typed, its_places = read_values(path)
        _refuse_two_spellings(typed, its_places)
        as_papermill_read = read_yaml_file(str(path))
        for key, value in typed.items():
            name = normal_key(key)
            in_files.add(name)
            is_set_again = name in injected and injected[name] != as_papermill_read.get(key)
            if not is_set_again:
                values[name] = value
                places |= {place: line for place, line in its_places.items() if place[:1] == (name,)}
    inline: dict[str, Any] = {}
    for text in options.get("parameters_yaml", ()):
        typed = parse_yaml(text, "papermill's -y").value or {}
        inline |= {normal_key(key): value for key, value in typed.items()}
    for key, text in [*options.get("parameters", ()), *options.get("parameters_raw", ())]:
        read: Any = injected.get(normal_key(key))
        inline[normal_key(key)] = spelt(read, text) if type(read) in (int, float) else read
    inline = {name: value for name, value in inline.items() if name in injected}  # without a user's own `_name`
    has_model_from_file = "model" in in_files or (bool(files) and "model" in injected and "model" not in inline)
    return _Given(values | inline, places, is_complete=has_model_from_file)


def _refuse_two_spellings(values: dict[str, Any], places: Places) -> None:
    """Refuses a file that has both `limit` and `Limit`."""
    seen = set()
    for key in values:
        name = normal_key(key)
        if name in seen:
            raise BadInputError(f"{places[name,]}: duplicate key `{key}`. Keep one of the two.")
        seen.add(name)


def _leave_notebook_folder() -> None:
    """Moves from notebooks/, where JupyterLab starts, to the project's folder, so that paths mean the same anywhere."""
    if (Path.cwd() == NOTEBOOKS or Path(COPY_MARK).exists()) and "JPY_SESSION_NAME" in os.environ:
        os.chdir("..")
