"""The lm-eval tasks that a study makes itself: from a user's file, from built-in text, and from long documents."""

import contextlib
import json
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regex

from quantstudy.config.tasks import BUILTIN_TASKS, LAST_WORD, PERPLEXITY, Task
from quantstudy.data.builtin import REQUEST_FOR_PROSE, as_an_answer, last_word_items, perplexity_paragraphs
from quantstudy.data.documents import UNSPACED, count_words, cut_into_passages, plain_text, read_entries
from quantstudy.data.questions import ANSWER_COLUMNS, LETTERS, read_quiz, turns_asked_in
from quantstudy.data.requests import Turns, said_in
from quantstudy.data.tables import Contents, TableFile
from quantstudy.errors import BadInputError

_FEWEST_REPLY_TOKENS = 32
_UNLABELLED_COLUMNS = {"", "text", "messages", "conversations", "conversation"}
_LEAST_WINDOWS = 2  # for each document, on average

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


def read_task(task: Task) -> Contents[dict[str, Any]]:
    """The file's items, as the rows of an lm-eval task."""
    path = Path(str(task.file)).expanduser()
    if not (task.is_text or _is_unlabelled(path, task)):
        quiz = read_quiz(path, task.question, task.answer)
        return quiz.holding([question._asdict() for question in quiz.items])
    if task.num_fewshot or task.max_gen_tokens:
        raise BadInputError(f"{path} has no questions, so it is scored as it stands. Remove the task's settings.")
    entries = read_entries(path)
    documents = [entry.document for entry in entries.items]
    if entries.kind == "text":
        passages = cut_into_passages("\n\n".join(map(str, documents)))
        return entries.holding([{"text": text} for text in passages], "passage")
    rows = [conversation_row(turns, options) for turns, _, _, options, _ in entries.items if not isinstance(turns, str)]
    answered = [row for row in rows if row["text"]]
    if not answered:
        raise BadInputError(f"No conversation in {path} has an assistant's turn to score. Give it as `prompts`.")
    return entries.holding(answered, "conversation")


def read_rows(task: Task) -> list[dict[str, Any]]:
    return read_task(task).items


def _is_unlabelled(path: Path, task: Task) -> bool:
    """Whether a task's table holds texts or conversations, and no answers to them."""
    if task.question or task.answer:
        return False
    is_header = {*filter(None, _UNLABELLED_COLUMNS), *ANSWER_COLUMNS}.intersection
    try:
        first = next(TableFile(path, is_header, "").rows(), None)
    except BadInputError:
        return False  # reading it as questions gives the better message
    return bool(first and first.fields.keys() & _UNLABELLED_COLUMNS and not first.fields.keys() & set(ANSWER_COLUMNS))


def conversation_row(turns: Turns, options: dict[str, Any]) -> dict[str, Any]:
    """Makes a conversation into a row. Its turns are JSON, since the rows of a data set must all nest alike."""
    answers = " ".join(said_in(turns[place]) for place in scored_turns(turns))
    return {"turns": json.dumps([turns, options], ensure_ascii=False), "text": answers}


def scored_turns(turns: Turns) -> list[int]:
    """The places of the assistant's answers and calls."""
    return [place for place, turn in enumerate(turns) if place and turn["role"] == "assistant" and said_in(turn)]


def _asking(task: Task, question: str) -> str:
    if turns := turns_asked_in(question):
        return question if task.chat_template else f"{plain_text(turns)}\nAnswer:"
    return f"Question: {question}\nAnswer:"


def task_config(task: Task, encode: Callable[[str], list[int]]) -> dict[str, Any]:
    contents = read_task(task)
    rows = contents.items
    if contents.kind in ("passage", "conversation"):
        return perplexity_task(task.name, rows) | {"process_results": _perplexity_results}
    if "choices" in rows[0]:
        return task_over(task.name, rows, "multiple_choice") | {
            "doc_to_text": _with_choices,
            "doc_to_choice": lambda row: list(LETTERS[: len(row["choices"])]),
            "doc_to_target": lambda row: row["right"],
            "target_delimiter": " ",
            "metric_list": [{"metric": "acc"}],
        }
    longest = max(len(encode(answer)) for row in rows for answer in row["answers"])
    reply_tokens = max(_FEWEST_REPLY_TOKENS, 2 * longest)  # a right reply may say it in more words
    return task_over(task.name, rows, "generate_until") | {
        "doc_to_text": lambda row: _asking(task, row["question"]),
        "doc_to_target": lambda row: row["answers"][0],
        "target_delimiter": " ",
        "generation_kwargs": {"until": ["\nQuestion:"], "do_sample": False, "max_gen_toks": reply_tokens},
        "process_results": lambda row, replies: judge(replies[0], row["answers"]),
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "exact_match")
        ],
    }


def _with_choices(row: dict[str, Any]) -> str:
    choices = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, row["choices"], strict=False)]
    question = plain_text(turns_asked_in(row["question"]) or row["question"])
    return "\n".join([f"Question: {question}", *choices, "Answer:"])


def _perplexity_results(row: dict[str, Any], logprobs: list[float]) -> dict[str, tuple[float, int]]:
    """Counts an item's words and bytes. lm-eval counts words by their spaces, and so overflows on Chinese."""
    text = row["text"]
    return {"word_perplexity": (logprobs[0], count_words(text)), "bits_per_byte": (logprobs[0], len(text.encode()))}


def builtin_configs(entry: str, in_chat_format: bool) -> list[dict[str, Any]]:
    """Makes the tasks of `builtin`. In the chat format each text is an assistant's turn, where a chat model writes."""
    last_word: dict[str, Any] = {"doc_to_text": "context", "doc_to_target": "word", "metric_list": [{"metric": "acc"}]}
    rows = [{"text": text} for text in perplexity_paragraphs()]
    if in_chat_format:
        last_word |= {"doc_to_text": lambda _: REQUEST_FOR_PROSE, "gen_prefix": "context"}
        rows = [row | {"turns": json.dumps([as_an_answer(row["text"]), {}])} for row in rows]
    configs = [perplexity_task(PERPLEXITY, rows), task_over(LAST_WORD, last_word_items(), "loglikelihood") | last_word]
    return [config for config in configs if config["task"] in BUILTIN_TASKS[entry]]


def perplexity_task(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    metrics = [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}]
    scoring = {"doc_to_text": "", "doc_to_target": "text", "metric_list": metrics}
    return task_over(name, rows, "loglikelihood_rolling") | scoring


def task_over(name: str, rows: list[dict[str, Any]], kind: str) -> dict[str, Any]:
    from datasets import Dataset, DatasetDict

    return {
        "task": name,
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": kind,
        "target_delimiter": "",
        "metadata": {"version": 1},
    }


def windowed_config(leaf: Any) -> dict[str, Any] | None:
    """Remakes a perplexity task with a window for each item. It returns None for other tasks, and for short texts."""
    if leaf.get_config("output_type") != "loglikelihood_rolling":
        return None
    rows = []
    for document in leaf.eval_docs:
        # A task counts a document's words and bytes in its own way, and each window takes its share of those.
        results = leaf.process_results(document, [0.0])
        if not all(isinstance(result, tuple) for result in results.values()):
            return None
        windows = cut_into_passages(leaf.doc_to_target(document))
        length = sum(map(len, windows))
        for window in windows:
            counts = {metric: count * len(window) / length for metric, (_, count) in results.items()}
            rows.append({"text": window, "counts": counts})
    if len(rows) < _LEAST_WINDOWS * len(leaf.eval_docs):
        return None
    aggregations = leaf.aggregation()
    directions = leaf.higher_is_better()
    metrics = [
        {"metric": name, "aggregation": aggregations[name], "higher_is_better": directions[name]}
        for name in rows[0]["counts"]
    ]
    return perplexity_task(leaf.task_name, rows) | {"metric_list": metrics, "process_results": _results}


def _results(row: dict[str, Any], logprobs: list[float]) -> dict[str, tuple[float, float]]:
    return {metric: (logprobs[0], count) for metric, count in row["counts"].items()}


def judge(reply: str, answers: list[str]) -> dict[str, float]:
    """`acc` if the reply begins with lines that hold an answer, and `exact_match` if those hold nothing else."""
    holds, is_exact = zip(*(_compare(reply, answer) for answer in answers), strict=True)
    return {"acc": float(any(holds)), "exact_match": float(any(is_exact))}


def _compare(reply: str, answer: str) -> tuple[bool, bool]:
    """Tells whether a reply holds an answer, and whether it holds nothing else, in as many lines as the answer has."""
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
    """Splits a text into words, without punctuation but with the symbols that matter. A number has one spelling."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")
    text = regex.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = regex.sub(r"(?<![\w.])\.(?=\d)", "0.", text)
    tokens = _TOKEN.findall(text) or [text.strip()]
    return [token.rstrip("0").rstrip(".") if regex.fullmatch(r"-?\d+\.\d+", token) else token for token in tokens]
