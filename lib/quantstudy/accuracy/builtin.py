"""The two lm-eval tasks behind `builtin`."""

import json
from typing import Any

from quantstudy.config.tasks import BUILTIN_TASKS, LAST_WORD, PERPLEXITY
from quantstudy.data.builtin_text import REQUEST_FOR_PROSE, as_an_answer, last_word_items, perplexity_paragraphs


def task_configs(entry: str, in_chat_format: bool) -> list[dict[str, Any]]:
    """In the chat format each text is an assistant's turn, which is where a chat model has learnt to write."""
    last_word: dict[str, Any] = {"doc_to_text": "context", "doc_to_target": "word", "metric_list": [{"metric": "acc"}]}
    rows = [{"text": text} for text in perplexity_paragraphs()]
    if in_chat_format:
        last_word |= {"doc_to_text": lambda _: REQUEST_FOR_PROSE, "gen_prefix": "context"}
        rows = [row | {"turns": json.dumps([as_an_answer(row["text"]), {}])} for row in rows]
    configs = [
        perplexity_task(PERPLEXITY, rows),
        task_over(LAST_WORD, last_word_items(), "loglikelihood") | last_word,
    ]
    return [config for config in configs if config["task"] in BUILTIN_TASKS[entry]]


def perplexity_task(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    metrics = [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}]
    return task_over(name, rows, "loglikelihood_rolling") | {
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": metrics,
    }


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
