"""Whether a model's free reply holds a right answer."""

import contextlib
import json
import unicodedata
from typing import Any

import regex

from quantstudy.data.documents import UNSPACED

_TOKEN = regex.compile(
    rf"""
    (?: (?<! [^\W{UNSPACED}] | \) ) - )? (?> \d+ (?: \.\d+ )? (?: /\d+ )? )    # a number, with its sign
    | [{UNSPACED}] \p{{M}}*
    | [^\W{UNSPACED}]+ (?: (?: \+{{1,2}} | [-\#] ) (?! [\w-] ) )?            # a word, such as C++ or A-
    | !?= | [<>+^\u2260\u2264\u2265] | (?<= \w [ ] ) [-*/] (?= [ ] \w )
    """,
    regex.VERBOSE,
)
_OPTION_LETTER = regex.compile(r"[A-H][-+#]*")


def judge(reply: str, answers: list[str]) -> dict[str, float]:
    """`acc` if the reply begins with lines that hold an answer, and `exact_match` if those hold nothing else."""
    verdicts = [_compare(reply, answer) for answer in answers]
    return {
        "acc": float(any(holds for holds, _ in verdicts)),
        "exact_match": float(any(is_exact for _, is_exact in verdicts)),
    }


def _compare(reply: str, answer: str) -> tuple[bool, bool]:
    """Looks at as many lines as the answer has or, if that is a JSON object or list, at the reply's first."""
    if right_value := _first_json(answer, whole=True):
        holds = _first_json(reply) == right_value
        return holds, holds and bool(_first_json(regex.sub(r"^```\w*|```$", "", reply.strip()), whole=True))
    lines = reply.strip().split("\n")[: answer.count("\n") + 1]
    said = _tokens("\n".join(lines))
    right = _tokens(answer)
    said_text, right_text = (f" {' '.join(tokens).casefold()} " for tokens in (said, right))
    if said_text == right_text:
        return True, True
    if len(right) == 1 and _OPTION_LETTER.fullmatch(right[0]):  # "a" is also a word, and a reply may name several
        return next(filter(_OPTION_LETTER.fullmatch, said), None) == right[0], False
    return right_text in said_text, False


def _first_json(text: str, whole: bool = False) -> str | None:
    """The first object or list in the text, in one spelling. With `whole`, the text must hold nothing else."""
    text = text.strip()
    start = regex.search(r"[\[{]", text)
    with contextlib.suppress(ValueError, RecursionError):
        if start:
            value, end = json.JSONDecoder(parse_float=_number).raw_decode(text, start.start())
            if not whole or (start.start(), end) == (0, len(text)):
                return json.dumps(value, sort_keys=True)
    return None


def _number(text: str) -> Any:
    number = float(text)
    return int(number) if number.is_integer() else number


def _tokens(text: str) -> list[str]:
    """Without punctuation, but with the symbols that change a meaning. Each number has one spelling."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")
    text = regex.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = regex.sub(r"(?<![\w.])\.(?=\d)", "0.", text)
    tokens = _TOKEN.findall(text) or [text.strip()]
    return [token.rstrip("0").rstrip(".") if regex.fullmatch(r"-?\d+\.\d+", token) else token for token in tokens]
