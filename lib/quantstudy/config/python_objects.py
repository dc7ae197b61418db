"""A researcher's functions and modifiers become plain Python source here, which a study stores like any other key.

Source can be read before it is run, and it changes only when the method does. A pickle would do neither.
"""

import ast
import functools
import importlib.machinery
import importlib.util
import inspect
import linecache
import math
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from quantstudy.errors import BadInputError

Code = dict[str, str]  # the source of each file, by its path within the folder that it is imported from

_WRITTEN_MODULE = "your_code"  # holds what was defined in cells or in a script
_MOST_CHARACTERS = 5_000_000
_MOST_VALUES = 100_000  # of a tensor that a function reads, such as a code book
_REMEDY = "Make it within the function, or move both to a module."


def is_of_class(value: Any, name: str) -> bool:
    """Goes by the class's name, so that its library need not be imported."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def with_objects_written(entry: dict[str, Any]) -> dict[str, Any]:
    """The scheme's entry with `module:name` in place of its function and its modifiers, and with their source."""
    module = _Module()
    written: dict[str, Any] = {}
    if callable(entry.get("function")):
        written["function"] = module.reference_to(entry["function"])
    steps = list(_flattened(entry.get("recipe")))
    if any(is_of_class(step, "Modifier") for step in steps):
        groups = {f"step_{place}_modifiers": _as_modifier(step, module) for place, step in enumerate(steps, start=1)}
        written["recipe"] = {"given_stage": groups}
    if not written:
        return entry
    code = {f"{_WRITTEN_MODULE}.py": "\n\n".join(module.statements) + "\n"} if module.statements else {}
    return entry | written | {"code": with_own_modules(code, module.references)}


def _flattened(steps: Any) -> Iterator[Any]:
    """One of llm-compressor's modifiers makes a list of two, which its own recipes flatten too."""
    for step in steps if isinstance(steps, list | tuple) else [steps]:
        yield from _flattened(step) if isinstance(step, list | tuple) else [step]


def _as_modifier(step: Any, module: "_Module") -> dict[str, Any]:
    if not is_of_class(step, "Modifier"):
        raise BadInputError(f"A recipe of modifiers also holds `{step}`. Give each as an object, as in GPTQModifier().")
    if step.initialized:
        raise BadInputError(f"This {type(step).__name__} has been applied to a model already. Make a new one.")
    is_stock = type(step).__module__.startswith("llmcompressor.")
    name = type(step).__name__ if is_stock else module.reference_to(type(step))
    try:
        return {name: step.model_dump(mode="json", exclude_unset=True)}
    except ValueError as error:
        raise BadInputError(f"The settings of {name} must be plain values, such as numbers and text: {error}") from None


class _Module:
    """The source of a module that defines some objects again, each after all that it reads."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.references: list[str] = []
        self._values: dict[str, Any] = {}

    def reference_to(self, value: Any) -> str:
        if home := _home_of(value):
            reference = f"{home}:{value.__name__}"
        else:
            name = f"{value.func.__name__}_with_arguments" if isinstance(value, functools.partial) else _name_of(value)
            self._bind(name, value)
            reference = f"{_WRITTEN_MODULE}:{name}"
        self.references.append(reference)
        return reference

    def _bind(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise BadInputError(f"The method reads two values that are both called `{name}`. Rename one.")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            statement = f"import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
        elif home := _home_of(value):
            statement = f"from {home} import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
        elif (inspect.isfunction(value) or inspect.isclass(value)) and _name_of(value) == name:
            statement = self._definition(value)
        else:
            statement = f"{name} = {self._expression(value, name)}"
        self.statements.append(statement)

    def _definition(self, value: Any) -> str:
        members = vars(value).values() if inspect.isclass(value) else [value]
        functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
        functions = [function for function in functions if function.__module__ == value.__module__]
        node = _node_of(value.__name__, functions[0]) if functions else None
        if not node:
            raise BadInputError(
                f"The source of `{value.__name__}` cannot be found. Define it in a notebook's cell or in a file."
            )
        if isinstance(node, ast.FunctionDef):  # its defaults are the values of when it was defined
            keywords = functions[0].__kwdefaults__ or {}
            node.args.defaults = [self._tree(default, node.name) for default in functions[0].__defaults__ or ()]
            node.args.kw_defaults = [
                self._tree(keywords[each.arg], each.arg) if each.arg in keywords else None
                for each in node.args.kwonlyargs
            ]
        source = ast.unparse(node)
        visible = dict(functions[0].__globals__)
        for function in functions:
            visible |= inspect.getclosurevars(function).nonlocals
        for name in sorted(set(_globals_read(symtable.symtable(source, "", "exec"))) & visible.keys()):
            if name != value.__name__ and not name.startswith("__"):
                self._bind(name, visible[name])
        return source

    def _tree(self, value: Any, name: str) -> ast.expr:
        return ast.parse(self._expression(value, name), mode="eval").body

    def _expression(self, value: Any, name: str) -> str:
        """Python that gives the value, which the method knows by this name."""

        def of(part: Any) -> str:
            return self._expression(part, name)

        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if kind in (type(None), bool, int, float, str, bytes, range):
            return repr(value)
        if kind in (list, tuple, set):
            items = sorted(map(of, value)) if kind is set else map(of, value)
            return f"{kind.__name__}([{', '.join(items)}])"
        if kind is dict:
            return "{" + ", ".join(f"{of(key)}: {of(item)}" for key, item in value.items()) + "}"
        if kind is functools.partial:
            self._bind("functools", functools)
            return f"functools.partial({of(value.func)}, *{of(value.args)}, **{of(value.keywords)})"
        if library == "torch" and kind.__name__ == "dtype":
            self._bind(library, sys.modules[library])
            return str(value)
        if library in ("torch", "numpy") and hasattr(value, "tolist") and math.prod(value.shape) <= _MOST_VALUES:
            self._bind(library, sys.modules[library])
            dtype = value.dtype if library == "torch" else repr(str(value.dtype))
            return f"{library}.asarray({of(value.tolist())}, dtype={dtype})"
        if inspect.isroutine(value) or inspect.isclass(value):
            self._bind(_name_of(value), value)
            return value.__name__
        raise BadInputError(f"The method reads `{name}`, a {kind.__name__}, which a study cannot store. {_REMEDY}")


def _name_of(value: Any) -> str:
    name = getattr(value, "__name__", "")
    if not name.isidentifier() or inspect.ismethod(value):
        raise BadInputError(f"A study cannot store {name or type(value).__name__}. Write it as a function, with `def`.")
    return name


def _home_of(value: Any) -> str | None:
    """The module from which another process can import the value."""
    home = getattr(value, "__module__", None) or "__main__"
    is_there = getattr(sys.modules.get(home), getattr(value, "__name__", ""), None) is value
    return home if is_there and home != "__main__" else None


def _node_of(name: str, function: Any) -> ast.FunctionDef | ast.ClassDef | None:
    """Finds the definition of this name that holds the function. inspect cannot find a class that a cell defined."""
    line = function.__code__.co_firstlineno
    tree = ast.parse("".join(linecache.getlines(function.__code__.co_filename)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            first = min(part.lineno for part in [node, *node.decorator_list])
            if first <= line <= (node.end_lineno or 0):
                return node
    return None


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _globals_read(inner)


def with_own_modules(code: Code, references: list[str]) -> Code:
    """Adds the source of the user's modules that the references name or the code imports, and of those that they do."""
    code = dict(code)
    waiting = [reference.partition(":")[0] for reference in references]
    waiting += [name for path, source in code.items() for name in _imports_in(path, source)]
    seen = {Path(path).parts[0].removesuffix(".py") for path in code} | {"quantstudy"}
    while waiting:
        if (top := waiting.pop().partition(".")[0]) not in seen:
            seen.add(top)
            found = _source_of(top)
            code |= found
            waiting += [name for path, source in found.items() for name in _imports_in(path, source)]
        if sum(map(len, code.values())) > _MOST_CHARACTERS:
            raise BadInputError(f"With `{top}`, the method has over 5 MB of source. Install that package with pip.")
    return dict(sorted(code.items()))


def _source_of(top: str) -> Code:
    """The files of a module or a package, which is looked for in the working folder first. None if it is installed."""
    spec = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd()), *sys.path]) or importlib.util.find_spec(top)
    if not spec or top in sys.stdlib_module_names:
        return {}
    place = Path([*(spec.submodule_search_locations or []), spec.origin or ""][0])
    if "site-packages" in place.parts or not (place.is_dir() or place.suffix == ".py"):
        return {}
    paths = sorted(place.rglob("*.py")) if place.is_dir() else [place]
    return {str(path.relative_to(place.parent)): importlib.util.decode_source(path.read_bytes()) for path in paths}


def _imports_in(path: str, source: str) -> Iterator[str]:
    try:
        tree = ast.parse(source, path)
    except SyntaxError as error:
        raise BadInputError(f"{path}, line {error.lineno}: {error.msg}. Mend that file.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
