"""Calibration text, built in or from a file or the hub, and whether it holds the items of a task."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import regex

from quantstudy.cache import work_folder
from quantstudy.config.named_files import is_local
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.builtin import calibration_conversations
from quantstudy.data.documents import UNSPACED, entry_in, plain_text, read_entries
from quantstudy.data.log import CALIBRATION, calibration_share
from quantstudy.data.requests import Prompt, in_chat_format, prompt_of
from quantstudy.data.tables import Row
from quantstudy.errors import BadInputError
from quantstudy.files import digest, fingerprint, read_or_set_aside, user_path, write_atomically

_CHARACTERS_PER_TOKEN = 8  # twice what is usual, so that enough is fetched for any tokenizer
_REPEAT = 16  # tokens. A run this long that comes again is boilerplate

_SHARE_OF_LOG = 0.75  # of the samples. The rest is other text, as a recipe overfits text of one kind
_WRITTEN_TOKENS = 256  # of each text that the model writes
_OPENING_WORDS = 2

# From prompts, and the most tokens of an answer, to the unquantized model's answers.
Writer = Callable[[list[list[int]], int], list[list[int]]]

_SHARED_RUN = 13  # words, the usual test for contamination
_STOCK_PHRASE = 5  # items. What so many have in common, such as a system prompt, gives none of them away
_HARMLESS_SHARE = 0.01  # of a task's items. Any two large texts from the web have a few sentences in common


def is_on_hub(calibration: Calibration) -> bool:
    return calibration.source.lower() != BUILTIN and not is_local(calibration.source)


def is_from_log(calibration: Calibration) -> bool:
    return Path(calibration.source).name == CALIBRATION


def can_be_written(calibration: Calibration) -> bool:
    """Whether the model writes whatever the text lacks. It adds nothing to a file or a data set of the user's."""
    return calibration.source.lower() == BUILTIN or is_from_log(calibration)


def calibration_revision(calibration: Calibration) -> str:
    """What identifies the calibration text. Local text is read for it, which finds a bad file before any work."""
    if _is_folder(calibration):
        return _fetched_path(calibration).stem
    if is_on_hub(calibration) and not _fetched_path(calibration).exists():
        return calibration.source
    entries = calibration_entries(calibration)
    if is_from_log(calibration):  # whose answers the model writes
        return digest([_SHARE_OF_LOG, [prompt_of(entry).body for entry in entries]])
    return digest([[entry.document, entry.max_tokens, entry.options, entry.answer_tokens] for entry in entries])


def begins_with_bos(tokenizer: Any, add_bos: bool | None) -> bool:
    """Whether prompts begin with BOS: as the study says, or else as the tokenizer does."""
    by_tokenizer = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return by_tokenizer if add_bos is None else add_bos


def calibration_samples(
    calibration: Calibration, tokenizer: Any, seed: int, add_bos: bool | None = None, write: Writer | None = None
) -> list[list[int]]:
    """Documents in a seeded order, joined and cut into samples of equal length that begin as a prompt does.

    `write` answers a log's requests, and makes up for what the built-in text lacks. Without it there may be fewer.
    """
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    opening = [bos] if begins_with_bos(tokenizer, add_bos) else []
    length, wanted = calibration.length, calibration.samples * calibration.length
    entries = calibration_entries(calibration)
    random.Random(seed).shuffle(entries)
    tokens: list[int] = []
    if is_from_log(calibration):
        tokens = _of_log(entries, tokenizer, int(_SHARE_OF_LOG * wanted), length, write)
        entries = list(map(Prompt, calibration_conversations()))
        random.Random(seed).shuffle(entries)
    for entry in entries:
        if len(tokens) < wanted:
            tokens += _encoded(entry, tokenizer)
    if len(tokens) < wanted and not can_be_written(calibration):
        raise BadInputError(
            f"The calibration text ({calibration.source}) has {len(tokens):,} tokens, and {calibration.samples} "
            f"samples of {length} need {wanted:,}. Lower `samples` or `length`, or name a longer `source`."
        )
    while write and len(tokens) < wanted:
        tokens += _written(tokenizer, wanted - len(tokens), write, random.Random(seed + len(tokens)))
    samples = [tokens[start : start + length] for start in range(0, min(wanted, len(tokens)), length)]
    samples = [sample for sample in samples if len(sample) == length] or samples
    return [sample if sample[:1] == opening else [*opening, *sample][: len(sample)] for sample in samples]


def _encoded(entry: Prompt, tokenizer: Any, awaits_answer: bool = False) -> list[int]:
    if isinstance(entry.document, list) and tokenizer.chat_template:
        ending = "continue_final_message" if entry.options.get("continue_final_message") else "add_generation_prompt"
        text = in_chat_format(tokenizer, entry.document, entry.options, **{ending: awaits_answer})
    else:
        text = plain_text(entry.document)
    return tokenizer.encode(text if awaits_answer else f"{text}\n\n", add_special_tokens=False)


def _of_log(entries: list[Prompt], tokenizer: Any, wanted: int, length: int, write: Writer | None) -> list[int]:
    """The log's requests, each with the model's answer. Neither a shared system prompt nor a long one may fill them."""
    longest = max(length // 2, 2 * wanted // len(entries))
    tokens: list[int] = []
    seen: set[int] = set()
    while entries and len(tokens) < wanted:
        count = math.ceil(2 * (wanted - len(tokens)) / longest)
        taken, entries = entries[:count], entries[count:]
        if write:
            prompts = [_encoded(prompt_of(entry), tokenizer, awaits_answer=True) for entry in taken]
            documents = [prompt + answer for prompt, answer in zip(prompts, write(prompts, longest // 2), strict=True)]
        else:
            documents = [_encoded(entry, tokenizer) for entry in taken]
        for document in documents:
            tokens += _without_repeats(document, seen)[-longest:]
    return tokens[:wanted]


def _written(tokenizer: Any, wanted: int, write: Writer, generator: random.Random) -> list[int]:
    """Text by the model itself: answers to the built-in calibration's requests, and what it makes of a word or two."""
    conversations = [prompt_of(Prompt(conversation)) for conversation in calibration_conversations()]
    openings = [Prompt(" ".join(str(each.answer).split()[:_OPENING_WORDS])) for each in conversations]
    entries = generator.choices([*conversations, *openings], k=math.ceil(wanted / _WRITTEN_TOKENS))
    prompts = [_encoded(entry, tokenizer, awaits_answer=True) for entry in entries]
    answers = write(prompts, min(wanted, _WRITTEN_TOKENS))
    # The samples already hold these requests once, so only the last tokens of each are repeated.
    return [token for prompt, answer in zip(prompts, answers, strict=True) for token in prompt[-_REPEAT:] + answer]


def _without_repeats(tokens: list[int], seen: set[int]) -> list[int]:
    """The tokens, less those that begin a run which an earlier document had. It adds their runs to `seen`."""
    runs = [hash(tuple(tokens[start : start + _REPEAT])) for start in range(len(tokens))]
    new = [token for token, run in zip(tokens, runs, strict=True) if run not in seen]
    seen.update(runs[:-_REPEAT])
    return new


def calibration_entries(calibration: Calibration) -> list[Prompt]:
    if calibration.source.lower() == BUILTIN:
        return list(map(Prompt, calibration_conversations()))
    if is_from_log(calibration):
        return calibration_share(Path(calibration.source))
    if is_on_hub(calibration) or _is_folder(calibration):
        return list(read_entries(_fetch(calibration)).items)
    return list(read_entries(user_path(calibration.source), calibration.column).items)


def _is_folder(calibration: Calibration) -> bool:
    """Whether the source is a folder, which the `datasets` library reads as a data set."""
    return calibration.source.lower() != BUILTIN and user_path(calibration.source).is_dir()


def _fetched_path(calibration: Calibration) -> Path:
    source = fingerprint(user_path(calibration.source)) if _is_folder(calibration) else calibration.source
    return work_folder("calibration") / f"{digest([source, calibration.model_dump(exclude={'source'})])}.json"


def _fetch(calibration: Calibration) -> Path:
    """Streams no more of a data set than calibrating needs, and keeps that for machines that are offline."""
    path = _fetched_path(calibration)
    if not read_or_set_aside(path, json.loads):
        from datasets import load_dataset

        try:
            rows = load_dataset(calibration.source, calibration.subset, split=calibration.split, streaming=True)
            lines = list(_enough_rows(rows.shuffle(seed=0, buffer_size=10_000), calibration))
        except (OSError, ValueError) as error:
            raise BadInputError(
                f"The calibration data set {calibration.source} cannot be loaded ({error}). "
                "Check its name, `subset` and `split`, or name a local file."
            ) from None
        write_atomically(path, f"[{','.join(lines)}]")
    return path


def _enough_rows(rows: Iterable[Any], calibration: Calibration) -> Iterator[str]:
    missing = calibration.samples * calibration.length * _CHARACTERS_PER_TOKEN
    for row in rows:
        line = json.dumps({"text": entry_in(Row(calibration.source, row), calibration.column).document})
        yield line
        missing -= len(line)
        if missing <= 0:
            return


def count_shared(texts: Iterable[str], items: Iterable[Any]) -> int:
    """How many items have a long run of words in common with the texts. An item is text, or nests some."""
    known = {run for text in texts for run in _runs(text)}
    copies = Counter(map(_text_in, items))
    shared = {text: known.intersection(_runs(text)) for text in copies}
    holders = Counter(run for runs in shared.values() for run in runs)
    return sum(copies[text] for text, runs in shared.items() if any(holders[run] < _STOCK_PHRASE for run in runs))


def flatters(shared: int, items: int) -> bool:
    return shared > _HARMLESS_SHARE * items


def _text_in(item: Any) -> str:
    if isinstance(item, dict):
        return _text_in(list(item.values()))
    if isinstance(item, list | tuple):
        return " ".join(map(_text_in, item))
    return item if isinstance(item, str) else ""


def _runs(text: str) -> Iterable[int]:
    words = regex.findall(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text.lower())
    return (hash(tuple(words[start : start + _SHARED_RUN])) for start in range(len(words) - _SHARED_RUN + 1))
