"""A user's file as an lm-eval task: a text for perplexity, or questions and answers for accuracy."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from quantstudy.accuracy.builtin import perplexity_task, task_over
from quantstudy.config.tasks import Task
from quantstudy.data.documents import read_passages
from quantstudy.data.questions import read_questions

_ANSWER_TOKENS = 32


def read_rows(task: Task) -> list[dict[str, Any]]:
    path = Path(str(task.file)).expanduser()
    if task.is_text:
        return [{"text": text} for text in read_passages(path)]
    return [question._asdict() for question in read_questions(path, task.question, task.answer)]


def task_config(task: Task) -> dict[str, Any]:
    if task.is_text:
        return perplexity_task(task.name, read_rows(task))
    return task_over(task.name, read_rows(task), "generate_until") | {
        "doc_to_text": lambda row: f"Question: {row['question']}\nAnswer:",
        "doc_to_target": lambda row: row["answers"][0],
        "target_delimiter": " ",
        "generation_kwargs": {"until": ["\nQuestion:"], "do_sample": False, "max_gen_toks": _ANSWER_TOKENS},
        "process_results": lambda row, replies: judge(replies[0], row["answers"]),
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "exact_match")
        ],
    }


def judge(reply: str, answers: list[str]) -> dict[str, float]:
    """By the reply's first line: `acc` if it holds an answer as whole words, `exact_match` if it holds nothing else."""
    said, rights = _words(reply.strip().partition("\n")[0]), [_words(answer) for answer in answers]
    return {"acc": float(any(f" {right} " in f" {said} " for right in rights)), "exact_match": float(said in rights)}


def _words(text: str) -> str:
    """Without case or punctuation, but a number keeps its sign and its decimals."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+", text)) or text.strip()
