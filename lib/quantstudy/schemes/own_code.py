"""A researcher's code runs only in the processes that try and apply a recipe. This module imports it there."""

import ast
import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantstudy.cache import work_folder
from quantstudy.config.python_objects import Code
from quantstudy.errors import BadInputError
from quantstudy.files import digest, fingerprint, write_atomically
from quantstudy.schemes.recipes import Recipe, modifiers_of, recipe

FUNCTION_MODIFIER = "quantstudy.schemes.function_modifier:FunctionModifier"

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")
_MAY_BE_PATH = re.compile(r"(?=.*\w)[^\0\n]+")  # "." and "/" alone only split and join text


def function_recipe(**settings: Any) -> Recipe:
    return recipe(**{FUNCTION_MODIFIER: settings})


def function_settings(given: Recipe | None) -> dict[str, Any]:
    """The settings of the step that applies a user's function. They are empty for any other recipe."""
    return dict(modifiers_of(given or {})).get(FUNCTION_MODIFIER, {})


def references_in(given: Recipe | None) -> list[str]:
    """The `module:name` of each function and modifier that the recipe takes from outside llm-compressor."""
    steps = modifiers_of(given or {})
    return [settings["function"] if name == FUNCTION_MODIFIER else name for name, settings in steps if ":" in name]


def require_found(reference: str, code: Code) -> None:
    if not _REFERENCE.fullmatch(reference):
        raise BadInputError(f"`{reference}` must be `module:name`, as in my_module:round_weights for my_module.py.")
    top = module_of(reference)
    if not (top in modules_of(code) or importlib.util.find_spec(top)):
        raise BadInputError(f"there is no module `{top}`. Put {top}.py into {Path.cwd()}, or install its package.")


def module_of(reference: str) -> str:
    """The module or the outermost package that a reference starts with."""
    return re.split("[.:]", reference)[0]


def modules_of(code: Code) -> set[str]:
    return {Path(path).parts[0].removesuffix(".py") for path in code}


def data_fingerprint(code: Code, given: Recipe) -> str | None:
    """A hash of the files, folders and environment variables that the code or a modifier's setting names."""
    settings = [repr(values) for name, values in modifiers_of(given) if ":" in name and name != FUNCTION_MODIFIER]
    patterns = {pattern for source in [*code.values(), *settings] for pattern in _patterns_in(ast.parse(source))}
    named = (re.sub("^~/", f"{Path.home()}/", pattern) for pattern in patterns if _MAY_BE_PATH.fullmatch(pattern))
    paths = sorted({path for pattern in named for path in glob.glob(pattern)})  # noqa: PTH207, as some are absolute
    values = [os.environ[name] for name in sorted(patterns) if name in os.environ]
    paths += filter(os.path.isfile, values)  # a folder may be the whole of $HOME
    marks = [*(fingerprint(Path(path)) for path in paths), *values]
    return digest(marks) if marks else None


def _patterns_in(node: ast.AST) -> Iterator[str]:
    """Each string as a pattern of paths, in which an f-string's fields match any name."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield glob.escape(node.value)
    elif isinstance(node, ast.JoinedStr):
        yield "".join(glob.escape(str(part.value)) if isinstance(part, ast.Constant) else "*" for part in node.values)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _patterns_in(child)


def make_importable(code: Code) -> None:
    """Writes the files into the cache. They replace any modules of their names that another scheme has imported."""
    folder = work_folder("code") / digest(code)
    for path, source in code.items():
        if not (folder / path).resolve().is_relative_to(folder):
            raise BadInputError(f"`{path}` cannot be the name of a file in `code`. Give a path within one folder.")
        write_atomically(folder / path, source)
    for name in [name for name in sys.modules if name.partition(".")[0] in modules_of(code)]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def imported(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module), name)


def own_frames(log: str) -> str:
    """Picks the frames that lie in the user's code out of a traceback, and gives their files their plain names."""
    folder = re.escape(str(work_folder("code")))
    frames = re.findall(rf'^ *File "{folder}/\w+/(.*\n(?: {{4}}.*\n)*)', log, re.MULTILINE)
    return "".join(f'  File "{frame}' for frame in dict.fromkeys(frames)).rstrip()
