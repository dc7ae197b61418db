"""Errors that are written for the user, who should see a sentence and no traceback."""

import difflib
from collections.abc import Iterable


class ExplainedError(Exception):
    """An error whose message gives the cause and the remedy."""

    exit_status = 1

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


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word or, if none is near, all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(known)}."
