"""The two lm-eval tasks behind `builtin`."""

from typing import Any

from quantstudy.config.tasks import BUILTIN_TASKS, LAST_WORD, PERPLEXITY
from quantstudy.data.builtin_text import last_word_items, perplexity_paragraphs


def task_configs(entry: str) -> list[dict[str, Any]]:
    last_word = {"doc_to_text": "context", "doc_to_target": "word", "metric_list": [{"metric": "acc"}]}
    configs = [
        perplexity_task(PERPLEXITY, [{"text": text} for text in perplexity_paragraphs()]),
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
