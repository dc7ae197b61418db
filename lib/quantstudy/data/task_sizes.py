"""How many items some tasks have, for a plan that has not loaded them."""

from typing import NamedTuple

from quantstudy.config.tasks import LAST_WORD, PERPLEXITY
from quantstudy.data.builtin_text import last_word_items, perplexity_paragraphs


class TaskSize(NamedTuple):
    items: int
    is_perplexity: bool = False


# The splits that lm-eval scores.
_STANDARD = {
    "arc_challenge": TaskSize(1172),
    "arc_easy": TaskSize(2376),
    "gsm8k": TaskSize(1319),
    "hellaswag": TaskSize(10_042),
    "ifeval": TaskSize(541),
    "lambada_openai": TaskSize(5153),
    "mmlu": TaskSize(14_042),
    "piqa": TaskSize(1838),
    "wikitext": TaskSize(62, is_perplexity=True),
    "winogrande": TaskSize(1267),
}


def known_size(task: str) -> TaskSize | None:
    if task == PERPLEXITY:
        return TaskSize(len(perplexity_paragraphs()), is_perplexity=True)
    if task == LAST_WORD:
        return TaskSize(len(last_word_items()))
    return _STANDARD.get(task.lower())
