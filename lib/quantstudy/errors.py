"""Errors that are written for the user, who should see a sentence and no traceback."""

import difflib
from collections.abc import Iterable


class ExplainedError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return [str(self)]


class BadInputError(ExplainedError):
    """The study cannot start as written. The command exits 2."""


class VariantsFailedError(ExplainedError):
    """The study finished and wrote its report, but a variant failed. The command exits 1."""


class OverBudgetError(ExplainedError):
    """A scheme is not within an accuracy budget that has `fail_on`. The command exits 3."""


class DiskFullError(ExplainedError):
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
