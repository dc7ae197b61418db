"""Reading parameters from the cells that a kernel has run.

The values are the kernel's variables, so any Python that sets one is honoured. The cells' source serves to refuse what
would be lost in silence: a misspelt name, a line that sets nothing, and a value left over from an earlier run.
"""

import ast
import contextlib
import difflib
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from quantstudy.config.fields import normal_key
from quantstudy.config.yaml_reader import spelt
from quantstudy.errors import BadInputError, suggest

INJECTED_HEADING = "# Parameters\n"  # how papermill starts the cell that it adds

# What the notebooks make from their parameters, each from those before it.
_PRODUCTS = ("parameters", "study", "whole_plan", "run", "plan", "chosen", "measurement", "timing", "results")
_HEADING = re.compile(r"^\s*# Parameters of", re.MULTILINE)
_LAST_READING = "_quantstudy_last_reading"
_RUN_AGAIN = "run the cells again from the parameters cell on"
_NEAR = 0.8  # `limt` is this like `limit`, and `results` is not this like `restarts`


class Cell(NamedTuple):
    number: int  # as in In[number]
    source: str  # with magics turned into calls

    @property
    def has_heading(self) -> bool:
        return bool(_HEADING.search(self.source))

    @property
    def is_injected(self) -> bool:
        return self.source.startswith(INJECTED_HEADING)

    def has_line_for(self, name: str) -> bool:
        """Whether a line starts by setting this name. It works on a cell that does not parse, too."""
        return bool(re.search(rf"^{name}\s*[:=,]", self.source, re.MULTILINE))


def read_cells(namespace: dict[str, Any], known: Collection[str], required: str) -> dict[str, Any]:
    """The known parameters that were set from the parameters cell up to the cell that is running.

    `required` is a parameter that the cell always sets, by which it is found if its heading is gone.
    """
    shell = namespace["get_ipython"]()
    history = [Cell(number, source) for number, source in enumerate(namespace["In"])]
    guard = _ProductGuard.of(shell)
    guard.watch(known, required)
    cells = _cells_in_force(history, namespace, required)
    guard.has_heading = cells[0].has_heading
    for cell in cells:
        if cell.number in shell.history_manager.exceptions:
            raise BadInputError(
                f"Cell [{cell.number}] failed, so the parameters are incomplete. Mend it, and {_RUN_AGAIN}."
            )
    values: dict[str, Any] = {}
    for cell in cells:
        _check_lines(cell, known, only_parameters=cell is cells[0] or cell.is_injected)
        values |= _values_set_in(cell, namespace, known)
    _refuse_leftovers(namespace, [name for name in known if name in namespace and name not in values])
    return values


def _cells_in_force(history: list[Cell], namespace: dict[str, Any], required: str) -> list[Cell]:
    """The latest run of the parameters cell, and all that ran after it.

    A kernel cannot see a cell that was edited and not run, so the cell must have run since it was last read.
    """
    running = history[-1].number
    last_reading, since = namespace.get(_LAST_READING, (0, 0))
    if last_reading != running:
        since = last_reading
    namespace[_LAST_READING] = (running, since)
    recent = history[since + 1 :]
    with_heading = [cell for cell in recent if cell.has_heading]
    with_required = [cell for cell in recent if cell.has_line_for(required)]
    not_injected = [cell for cell in with_required if not cell.is_injected]
    candidates = with_heading or not_injected or with_required
    if not candidates:
        raise BadInputError(
            f"The parameters cell must run before this one each time, so that its edits count: {_RUN_AGAIN}. "
            f"It needs a line `{required} = ...`, and no cell magic such as %%time."
        )
    return history[candidates[-1].number :]


def _check_lines(cell: Cell, known: Collection[str], only_parameters: bool) -> None:
    """Refuses a misspelt name, and a line that looks like a setting and sets nothing.

    A cell that is not `only_parameters` may have variables of its own, unless they are nearly a parameter's name.
    """
    for statement in _statements(ast.parse(cell.source)):
        line = ast.unparse(statement)
        if isinstance(statement, ast.AnnAssign) and statement.value is None:
            name = ast.unparse(statement.target)
            value = ast.unparse(statement.annotation)
            if only_parameters or normal_key(name) in known:
                raise BadInputError(f"`{line}` sets nothing, since a cell is Python. Write `{name} = {value}`.")
        is_formula = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare | ast.BinOp | ast.Dict)
        if only_parameters and is_formula:
            raise BadInputError(f"`{line}` sets nothing. Write each parameter as `name = value`.")
        for name in _assigned_by(statement):
            key = normal_key(name)
            if name.startswith("_") or name in known or (only_parameters and key in known):
                continue
            if only_parameters or difflib.get_close_matches(key, known, cutoff=_NEAR):
                raise BadInputError(
                    f"Unknown parameter `{name}`. {suggest(key, known)} Start a variable of your own with `_`."
                )


def _values_set_in(cell: Cell, namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The present values of the parameters that this cell is sure to have set, which excludes those under an `if`."""
    values = {}
    for statement in ast.parse(cell.source).body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        for name in _assigned_by(statement):
            if normal_key(name) not in known or name not in namespace:
                continue
            value = namespace[name]
            literal = statement.value
            if type(value) is float and isinstance(literal, ast.Constant) and literal.value == value:
                value = spelt(value, str(ast.get_source_segment(cell.source, literal)))
            values[normal_key(name)] = value
    return values


def _refuse_leftovers(namespace: dict[str, Any], names: list[str]) -> None:
    """Refuses values that no line accounts for. It removes them, so that a deleted line gives the default next time."""
    if not names:
        return
    for name in names:
        del namespace[name]
    listed = ", ".join(f"`{name}`" for name in names)
    raise BadInputError(
        f"The kernel held a value for {listed} that no plain line of the parameters cell sets. If you removed the "
        f"line, that value is now forgotten: {_RUN_AGAIN}. Otherwise add `{names[0]} = ...` to that cell, "
        "outside any `if`."
    )


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Every statement that runs in the notebook's own namespace, which leaves out functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            continue
        if isinstance(child, ast.stmt):
            yield child
        yield from _statements(child)


def _assigned_by(statement: ast.stmt) -> list[str]:
    """The variables on the left of an assignment."""
    targets: list[ast.expr]
    match statement:
        case ast.Assign():
            targets = statement.targets
        case ast.AugAssign() | ast.AnnAssign(value=ast.expr()):
            targets = [statement.target]
        case _:
            return []
    nodes = [node for target in targets for node in ast.walk(target)]
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


class _ProductGuard:
    """Removes the study, plan and run from the kernel once they are out of date, so that no cell goes on with them.

    They are out of date when the parameters cell runs or is read again, and when a cell that makes one of them fails.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.has_heading = True
        self._namespace = namespace
        self._products: list[str] = []
        self._required = ""

    @classmethod
    def of(cls, shell: Any) -> "_ProductGuard":
        """The kernel's one guard, which is registered on first use."""
        for callback in shell.events.callbacks["post_run_cell"]:
            if isinstance(callback, cls):
                return callback
        guard = cls(shell.user_ns)
        shell.events.register("post_run_cell", guard)
        return guard

    def watch(self, known: Collection[str], required: str) -> None:
        """Starts afresh, for a new reading of these parameters."""
        self._products = [name for name in _PRODUCTS if name not in known]
        self._required = required
        self._remove(self._products)

    def __call__(self, result: Any) -> None:
        """IPython calls this after every cell."""
        if result is None:  # the cell was interrupted before it began
            return
        cell = Cell(result.execution_count, result.info.transformed_cell or result.info.raw_cell)
        last_reading, _ = self._namespace.get(_LAST_READING, (0, 0))
        is_parameters_cell = cell.has_heading or (not self.has_heading and cell.has_line_for(self._required))
        if is_parameters_cell and cell.number != last_reading:
            self._remove([name for name in self._products if not cell.has_line_for(name)])
        elif not result.success:
            self._remove(self._products_from(cell))
        error = result.error_in_exec
        if isinstance(error, NameError) and error.name in self._products:
            print(
                f"There is no `{error.name}` for the present parameters, because a cell above was refused or has not "
                f"run since they changed. Mend what it says, and {_RUN_AGAIN}.",
                file=sys.stderr,
            )

    def _products_from(self, cell: Cell) -> list[str]:
        """The first product that this cell makes, and all that follow from it."""
        assigned: set[str] = set()
        with contextlib.suppress(SyntaxError):  # such a cell is the user's own, and none of it ran
            for statement in _statements(ast.parse(cell.source)):
                assigned.update(_assigned_by(statement))
        for index, name in enumerate(self._products):
            if name in assigned:
                return self._products[index:]
        return []

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._namespace.pop(name, None)
