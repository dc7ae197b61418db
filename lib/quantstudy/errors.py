"""Errors that are written for the user, who should see a sentence and no traceback."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator

from quantstudy.redaction import scrub


class ExplainedError(Exception):
    """An error whose message gives the cause and the remedy."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(scrub(message))

    def _render_traceback_(self) -> list[str]:
        """The lines that IPython shows in place of the traceback."""
        return [str(self)]


class BadInputError(ExplainedError):
    """The study cannot start as written."""

    exit_status = 2


class VariantsFailedError(ExplainedError):
    """The study finished and wrote its report, but a variant failed."""


class OverBudgetError(ExplainedError):
    """A scheme is not within an accuracy budget that has `fail_on`."""

    exit_status = 3


class DiskFullError(ExplainedError):
    """A write failed for lack of space."""

    def __init__(self, folder: object) -> None:
        super().__init__(
            f"The disk that holds {folder} is full. Finished results are safe: free some space "
            "(`quantstudy cache` shows the checkpoints), and the same command carries on."
        )


@contextlib.contextmanager
def writing_in(folder: object, remedy: str) -> Iterator[None]:
    """Explains a write that fails within the block."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError(folder) from None
        raise BadInputError(f"Cannot write {folder}: {error.strerror or error}. {remedy}") from None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Begins the message of any bad input with where it is."""
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{place}{error}") from None


class Mistakes:
    """Gathers the refusals of several checks, so that the user can mend all of them at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except BadInputError as error:
            self.messages += str(error).splitlines()

    def refuse(self) -> None:
        if self.messages:
            raise BadInputError("\n".join(dict.fromkeys(self.messages)))


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word or, if none is near, all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(known)}."
