"""Calibration text: built in, from a local file, or from a data set on the hub."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantstudy.cache import work_folder
from quantstudy.config.named_files import is_local
from quantstudy.config.study import Calibration
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.builtin_text import calibration_conversations, calibration_paragraphs
from quantstudy.data.documents import Entry, entry_in, plain_text, read_entries
from quantstudy.data.log import CALIBRATION, calibration_share
from quantstudy.data.tables import Row, column_name
from quantstudy.data.turns import in_chat_format
from quantstudy.errors import BadInputError
from quantstudy.files import digest, fingerprint, read_or_set_aside, user_path, write_atomically

_CHARACTERS_PER_TOKEN = 8  # twice what is usual, so that enough is fetched for any tokenizer
_REPEAT = 16  # tokens. A run this long that comes again is boilerplate


def is_on_hub(calibration: Calibration) -> bool:
    return calibration.source.lower() != BUILTIN and not is_local(calibration.source)


def is_from_log(calibration: Calibration) -> bool:
    return Path(calibration.source).name == CALIBRATION


def calibration_revision(calibration: Calibration) -> str:
    """What identifies the calibration text. Local text is read for it, which finds a bad file before any work."""
    if _is_folder(calibration):
        return _fetched_path(calibration).stem
    is_unfetched = is_on_hub(calibration) and not _fetched_path(calibration).exists()
    return calibration.source if is_unfetched else digest(calibration_entries(calibration))


def begins_with_bos(tokenizer: Any, add_bos: bool | None) -> bool:
    """The study's rule: as it says, or else as the tokenizer does."""
    by_tokenizer = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return by_tokenizer if add_bos is None else add_bos


def calibration_samples(
    calibration: Calibration, tokenizer: Any, seed: int, add_bos: bool | None = None
) -> list[list[int]]:
    """Documents in a seeded order, joined and cut into samples of equal length that begin as a prompt does."""
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    opening = [bos] if begins_with_bos(tokenizer, add_bos) else []
    entries = calibration_entries(calibration)
    random.Random(seed).shuffle(entries)
    logged = len(entries) if is_from_log(calibration) else 0
    if logged:
        entries += map(Entry, calibration_conversations())
    if logged or calibration.source == BUILTIN:  # prose only makes up a shortfall, held-out text last
        entries += map(Entry, calibration_paragraphs())
    length, wanted = calibration.length, calibration.samples * calibration.length
    tokens: list[int] = []
    seen: set[int] = set()
    for number, (document, _, options, _) in enumerate(entries):
        if isinstance(document, list) and tokenizer.chat_template:
            text = in_chat_format(tokenizer, document, options)
        else:
            text = plain_text(document)
        encoded = tokenizer.encode(f"{text}\n\n", add_special_tokens=False)
        if number < logged:  # neither a shared system prompt nor a few long requests may fill the samples
            encoded = _without_repeats(encoded, seen)[-max(length // 2, 2 * wanted // logged) :]
        tokens += encoded
        if len(tokens) >= wanted:
            samples = [tokens[start : start + length] for start in range(0, wanted, length)]
            return [sample if sample[:1] == opening else [*opening, *sample][:length] for sample in samples]
    raise BadInputError(
        f"The calibration text ({calibration.source}) has {len(tokens):,} tokens, and {calibration.samples} samples "
        f"of {length} need {wanted:,}. Lower `samples` or `length`, or name a longer `source`."
    )


def _without_repeats(tokens: list[int], seen: set[int]) -> list[int]:
    """The tokens, less those that begin a run which an earlier document had. It adds their runs to `seen`."""
    runs = [hash(tuple(tokens[start : start + _REPEAT])) for start in range(len(tokens))]
    new = [token for token, run in zip(tokens, runs, strict=True) if run not in seen]
    seen.update(runs[:-_REPEAT])
    return new


def calibration_entries(calibration: Calibration) -> list[Entry]:
    if calibration.source.lower() == BUILTIN:
        return list(map(Entry, calibration_conversations()))
    if is_from_log(calibration):
        return calibration_share(Path(calibration.source))
    if is_on_hub(calibration) or _is_folder(calibration):
        return list(read_entries(_fetch(calibration)).items)
    return list(read_entries(user_path(calibration.source), calibration.column).items)


def _is_folder(calibration: Calibration) -> bool:
    """Such a source is a data set, which the `datasets` library reads."""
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
        fields = {column_name(key): value for key, value in row.items()}
        line = json.dumps({"text": entry_in(Row(calibration.source, fields, {}), calibration.column).document})
        yield line
        missing -= len(line)
        if missing <= 0:
            return
