"""What a reader made of a user's file, so that the plan can show it."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from quantstudy.data.tables import Table

Item = TypeVar("Item")
Other = TypeVar("Other")

_EXAMPLE_CHARACTERS = 160


@dataclass(frozen=True)
class Contents(Generic[Item]):
    items: list[Item]
    kind: str  # of an item, such as "question"
    used: list[str] = field(default_factory=list)  # columns
    unused: list[str] = field(default_factory=list)
    share: float = 1  # of the file
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, table: Table, items: list[Item], kind: str) -> "Contents[Item]":
        unused = [name for name in table.columns if name not in table.used]
        return cls(items, kind, list(table.used), unused, table.share, table.notes)

    def holding(self, items: list[Other], kind: str | None = None) -> "Contents[Other]":
        """The same file, with its items in another form."""
        return Contents(items, kind or self.kind, self.used, self.unused, self.share, self.notes)

    def describe(self) -> str:
        """The count, the columns and one example."""
        parts = [f"{len(self.items):,} {self.kind}{'s' * (len(self.items) != 1)}"]
        if self.share < 1:
            parts.append(f", which are {self.share:.0%} of a large file")
        if self.used:
            parts.append(f", from {_listed(self.used)}")
        if self.unused:
            parts.append(f"; not used: {_listed(self.unused)}")
        parts += [f"; {note}" for note in self.notes]
        return f"{''.join(parts)}. The first: {json.dumps(_shortened(self.items[0]), ensure_ascii=False)}"


def _listed(columns: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in columns[:12])


def _shortened(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return _shortened({name: part for name, part in value._asdict().items() if part is not None})
    if isinstance(value, dict):
        return {name: _shortened(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_shortened(part) for part in value[:6]]
    if isinstance(value, str) and len(value) > _EXAMPLE_CHARACTERS:
        return f"{value[:_EXAMPLE_CHARACTERS]}…"
    return value


def read_once(reader: Callable[..., Contents[Item]]) -> Callable[..., Contents[Item]]:
    """Keeps what a reader returned until the file changes. A plan asks for it several times."""

    @functools.lru_cache(maxsize=16)
    def read(path: Path, version: object, *options: Any) -> Contents[Item]:
        return reader(path, *options)

    @functools.wraps(reader)
    def read_if_changed(path: Path, *options: Any) -> Contents[Item]:
        stat = path.stat() if path.is_file() else None
        return read(path, stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns), *options)

    return read_if_changed
