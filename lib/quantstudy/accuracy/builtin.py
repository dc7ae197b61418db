"""The two lm-eval tasks behind `builtin`."""

import re
from typing import Any

from quantstudy.study.builtin_text import evaluation_paragraphs

PERPLEXITY = "builtin_perplexity"
LAST_WORD = "builtin_last_word"


def last_word_items() -> list[dict[str, str]]:
    """As in LAMBADA: a paragraph up to the end of one of its sentences, whose last word is the answer."""
    items = []
    for paragraph in evaluation_paragraphs():
        endings = re.finditer(r" [a-z]{3,}(?=[.:](\s|$))", paragraph)
        if ending := next((found for found in endings if paragraph.count(" ", 0, found.start()) >= 15), None):
            items.append({"context": paragraph[: ending.start()], "word": ending[0]})
    return items


def task_configs() -> list[dict[str, Any]]:
    paragraphs = [{"text": text} for text in evaluation_paragraphs()]
    return [
        _task(PERPLEXITY, paragraphs, "loglikelihood_rolling", "", "text", "word_perplexity", "bits_per_byte"),
        _task(LAST_WORD, last_word_items(), "loglikelihood", "context", "word", "acc"),
    ]


def _task(name: str, rows: list[dict[str, str]], kind: str, prompt: str, target: str, *metrics: str) -> dict[str, Any]:
    from datasets import Dataset, DatasetDict

    return {
        "task": name,
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": kind,
        "doc_to_text": prompt,
        "doc_to_target": target,
        "target_delimiter": "",
        "metric_list": [{"metric": metric} for metric in metrics],
        "metadata": {"version": 1},
    }
