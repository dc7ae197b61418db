"""A user's file as an lm-eval task: texts or conversations for perplexity, or questions for accuracy."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantstudy.accuracy.builtin import perplexity_task, task_over
from quantstudy.accuracy.judging import judge
from quantstudy.config.tasks import Task
from quantstudy.data.contents import Contents
from quantstudy.data.documents import count_words, cut_into_passages, plain_text, read_entries
from quantstudy.data.questions import ANSWER_COLUMNS, LETTERS, read_quiz, turns_asked_in
from quantstudy.data.tables import Table
from quantstudy.data.turns import Turns, said_in
from quantstudy.errors import BadInputError

PERPLEXITY_KINDS = ("passage", "conversation")

_FEWEST_REPLY_TOKENS = 32
_UNLABELLED_COLUMNS = {"", "text", "messages", "conversations", "conversation"}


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
    rows = [conversation_row(turns, options) for turns, _, options, _ in entries.items if not isinstance(turns, str)]
    answered = [row for row in rows if row["text"]]
    if not answered:
        raise BadInputError(f"No conversation in {path} has an assistant's turn to score. Give it as `prompts`.")
    return entries.holding(answered, "conversation")


def read_rows(task: Task) -> list[dict[str, Any]]:
    return read_task(task).items


def _is_unlabelled(path: Path, task: Task) -> bool:
    """Whether the table holds texts or conversations, and no answers to them."""

    def is_header(names: set[str]) -> bool:
        return bool(names & {*_UNLABELLED_COLUMNS, *ANSWER_COLUMNS} - {""})

    if task.question or task.answer:
        return False
    try:
        first = next(Table(path, is_header, "").rows(), None)
    except BadInputError:
        return False  # reading it as questions gives the better message
    return bool(first and first.fields.keys() & _UNLABELLED_COLUMNS and not first.fields.keys() & set(ANSWER_COLUMNS))


def conversation_row(turns: Turns, options: dict[str, Any]) -> dict[str, Any]:
    """The turns are JSON, as the rows of a data set must all nest alike."""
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
    if contents.kind in PERPLEXITY_KINDS:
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
    """lm-eval counts words by their spaces, so its perplexity overflows on Chinese."""
    text = row["text"]
    return {"word_perplexity": (logprobs[0], count_words(text)), "bits_per_byte": (logprobs[0], len(text.encode()))}
