"""Reading YAML 1.2 with the line of each value, and without losing how a value was typed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor

from quantstudy.errors import BadInputError
from quantstudy.files import read_text

MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 20
MAX_FILE_BYTES = 256_000

KeyPath = tuple[str | int, ...]  # the keys and indices that lead to a value

_NO_BREAK_SPACE = "\u00a0"


class Spelt:
    """A number that remembers its spelling, since `1.10` is a number in one field and a tag in another."""

    text: str


class _SpeltInt(Spelt, int):
    pass


class _SpeltFloat(Spelt, float):
    pass


class Unquoted(str):
    """Text that stood without quotes, so that `on` can be a switch where `"on"` is a word."""


class Document(NamedTuple):
    value: Any
    lines: dict[KeyPath, int]


def spelt(number: float, text: str) -> Spelt:
    """The number, with the text that it was read from."""
    result = _SpeltInt(number) if isinstance(number, int) else _SpeltFloat(number)
    result.text = text
    return result


def plain(value: Any) -> Any:
    """The value in Python's own types, without the record of how it was typed."""
    match value:
        case dict():
            return {plain(key): plain(item) for key, item in value.items()}
        case list():
            return [plain(item) for item in value]
        case _SpeltInt():
            return int(value)
        case _SpeltFloat():
            return float(value)
        case Unquoted():
            return str(value)
    return value


def read_yaml(path: Path) -> Any:
    """The content of a user's YAML file. Dates stay text, and a fault is refused with its line."""
    return plain(parse_yaml(read_text(path, MAX_FILE_BYTES), str(path)).value)


def parse_yaml(text: str, source: str) -> Document:
    """The values of a YAML text as they were typed, and their lines. `source` names the text in a refusal."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    try:
        root = reader.compose(text)
        if root is None:
            return Document(None, {})
        lines = _locate_values(root, source)
        return Document(reader.constructor.construct_document(root), lines)
    except (YAMLError, ValueError, KeyError, TypeError) as error:  # the last three come from tags, as in `!!int x`
        raise BadInputError(_describe(error, text, source)) from None
    except RecursionError:
        raise BadInputError(f"{source} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None


class _Constructor(SafeConstructor):
    def construct_spelt_int(self, node: ScalarNode) -> Spelt:
        return spelt(self.construct_yaml_int(node), node.value)

    def construct_spelt_float(self, node: ScalarNode) -> Spelt:
        return spelt(self.construct_yaml_float(node), node.value)

    def construct_text(self, node: ScalarNode) -> str:
        text: str = self.construct_scalar(node)
        return text if node.style else Unquoted(text)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_spelt_int)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_spelt_float)
_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_text)


def _locate_values(root: Node, source: str) -> dict[KeyPath, int]:
    """The line of each value. This enforces the limits too, before anything is built from the nodes."""
    lines = {}
    for count, (path, node) in enumerate(_walk(root, ())):
        line = node.start_mark.line + 1
        if count >= MAX_VALUES:
            raise BadInputError(f"{source} expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
        if str(path[-1]).startswith(_NO_BREAK_SPACE):  # it looks indented, but YAML puts it in the mapping above
            raise BadInputError(f"{source}, line {line}: this is indented with a no-break space. Use plain spaces.")
        lines[path] = line
    return lines


def _walk(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    """Yields every key and list item below a node. It removes the empty items that a lone `-` makes."""
    if len(path) > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, MappingNode):
        for key, value in node.value:
            below = (*path, key.value if isinstance(key, ScalarNode) else "?")
            yield below, key
            yield from _walk(value, below)
    elif isinstance(node, SequenceNode):
        node.value = [item for item in node.value if item.value != "" or item.style]
        for index, item in enumerate(node.value):
            yield (*path, index), item
            yield from _walk(item, (*path, index))


def _describe(error: Exception, text: str, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    place = f"{source}, line {mark.line + 1}" if mark else source
    problem = str(getattr(error, "problem", None) or error).splitlines()[0]
    if isinstance(error, DuplicateKeyError):
        return f"{place}: {problem.partition(' with value')[0]}. Keep one of the two."
    advice = "Check brackets and quotes, and indent with spaces."
    return f"{place}: this is not valid YAML ({problem}). {advice}{no_break_space_hint(text)}"


def no_break_space_hint(text: str) -> str:
    """A sentence to add to a refusal if the text has a no-break space, which an editor does not show."""
    before, found, _ = text.partition(_NO_BREAK_SPACE)
    line = before.count("\n") + 1
    return f" Line {line} has a no-break space, which YAML reads as a letter: retype it." if found else ""
