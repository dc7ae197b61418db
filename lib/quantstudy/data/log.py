"""A log of requests, read once into the run's folder: whole requests, their conversations and their slices."""

import contextlib
import functools
import json
import shutil
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from quantstudy.config.study import Study
from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.arrivals import BusyPeriod, busy_period, spread
from quantstudy.data.documents import TEXT_COLUMNS, entry_in
from quantstudy.data.envelopes import WRAPPERS, unwrapped
from quantstudy.data.prompts import Prompt, prompt_of
from quantstudy.data.slices import Item, RequestSet, by_content, by_label
from quantstudy.data.tables import MOST_BYTES, Row, Table, column_name
from quantstudy.data.traces import seconds_of
from quantstudy.data.turns import NotOnlyTextError, parsed
from quantstudy.errors import BadInputError, suggest, writing_in
from quantstudy.files import digest, read_or_set_aside, suffix_of, user_path, write_atomically
from quantstudy.versions import METHOD

KEPT = ".log"  # in a run. Nothing in it is ever published
CALIBRATION = "log-calibration.jsonl"
_POOL = 4096  # conversations that may judge or calibrate
_CALIBRATING = 5  # one conversation in so many
_GREETING = 16  # characters. So short a first turn does not tell conversations apart
_LONGEST_LABEL = 40
_FEWEST_FOR_A_MIX = 100


class Logged(BaseModel):
    name: str  # its place in the file
    prompt: Prompt
    conversation: int
    label: str = ""
    seconds: float | None = None  # when it came


class Log(BaseModel):
    """Of a large log, a sample of whole conversations."""

    requests: list[Logged]
    rows: int
    share: float
    left_out: dict[str, int]  # among the sampled rows, by the reason
    notes: list[str]
    judging: list[tuple[int, tuple[str, ...]]]  # a request of each conversation that may judge, and its slices
    calibrating: int
    busy: BusyPeriod | None  # of all its rows

    @functools.cached_property
    def request_set(self) -> RequestSet:
        items = [Item(self.requests[place].name, self.requests[place].prompt, slices) for place, slices in self.judging]
        return RequestSet.of(items, is_users=True)

    def conversations(self, when_busy: bool = False) -> list[list[Prompt]]:
        """If the sample holds enough of the busy period's requests, they can stand for its mix."""
        busy = [request for request in self.requests if when_busy and self.busy and self.busy.holds(request.seconds)]
        found = defaultdict(list)
        for request in busy if len(busy) >= _FEWEST_FOR_A_MIX else self.requests:
            found[request.conversation].append(request.prompt)
        return list(found.values())

    @functools.cached_property
    def revision(self) -> str:
        return digest([[request.prompt for request in self.requests], self.busy and self.busy.model_dump()])


def keep_log(study: Study) -> Path:
    """Reads the study's log, unless its run already has it as it is now. Returns the file that all stages read."""
    files = _files_of(study)
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    kept = study.run_folder / KEPT / digest([stamps, study.slice_by, METHOD]) / "log.json"
    if not read_or_set_aside(kept, Log.model_validate_json):
        log, calibrating = _Reader(files, study.slice_by).read()
        with writing_in(study.run_folder.parent, "Change `output_dir`."):
            study.run_folder.mkdir(parents=True, exist_ok=True)
            (study.run_folder / KEPT).mkdir(mode=0o700, exist_ok=True)
            write_atomically(kept.with_name(CALIBRATION), "".join(f"{_with_answer(own)}\n" for own in calibrating))
            write_atomically(kept, log.model_dump_json())
    return kept


def forget_other_logs(study: Study) -> None:
    for folder in (study.run_folder / KEPT).glob("*/"):
        if str(folder / "log.json") != study.found.log:
            shutil.rmtree(folder)


def log_of(study: Study) -> Log:
    return _load(str(study.found.log))


@functools.lru_cache(maxsize=2)
def _load(path: str) -> Log:
    return Log.model_validate_json(Path(path).read_bytes())


def _with_answer(prompt: Prompt) -> str:
    answer = {"response": prompt.answer} if prompt.answer else {}
    return json.dumps(prompt.body | answer)


def _files_of(study: Study) -> list[Path]:
    given = user_path(str(study.log)).absolute()
    pattern = "*" if given.is_dir() else given.name
    files = [given] if given.is_file() else sorted((given if given.is_dir() else given.parent).glob(pattern))
    if files := [path for path in files if path == given or suffix_of(path) in TABLE_SUFFIXES]:
        return files
    raise BadInputError(
        f"{study.place('log')}there is no log at {study.log} (looked from {Path.cwd()}). Check the path."
    )


class _Reader:
    """No message of its own holds any of the log's text."""

    def __init__(self, files: list[Path], slice_by: str | None) -> None:
        self._slice_by = slice_by
        self._left_out: Counter[str] = Counter()
        remedy = "`messages` or `prompt`. Save the requests as JSONL, one body a line."
        self._tables = [Table(path, set(TEXT_COLUMNS).intersection, remedy, self._left_out) for path in files]
        self._share = min(1, MOST_BYTES / max(1, sum(table.bytes for table in self._tables)))
        self._rows = 0
        self._times: list[float] = []

    def read(self) -> tuple[Log, list[Prompt]]:
        requests = list(self._requests())
        path = self._tables[0].path
        if not requests:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in self._left_out.items()) or "it is empty"
            raise BadInputError(
                f"{path} has no request that a study can send ({reasons}). Each row needs `messages` or `prompt`. "
                "Give a file of lengths alone as a workload's `trace`."
            )
        if self._slice_by and not any(request.label for request in requests):
            fields = suggest(column_name(self._slice_by), list(self._tables[0].columns))
            raise BadInputError(f"No row of {path} has a value for `slice_by: {self._slice_by}`. {fields}")
        judging, calibrating = self._split(requests)
        log = Log(
            requests=requests,
            rows=self._rows,
            share=self._share,
            left_out=self._left_out,
            notes=[note for table in self._tables for note in table.notes],
            judging=judging,
            calibrating=len(calibrating),
            busy=busy_period(spread(self._times)),
        )
        return log, calibrating

    def _requests(self) -> Iterator[Logged]:
        """A batch's output joins its input by `custom_id`, in whichever order they come."""
        batched: dict[str, Logged] = {}
        lengths: dict[str, Any] = {}
        for table in self._tables:
            for row in map(unwrapped, table.rows()):
                joint = str(row.fields.get("custom id", ""))
                opening = _opening(row)
                if joint and opening is None:
                    lengths[joint] = row.fields.get("completion tokens")
                    continue
                self._rows += 1
                seconds = self._time_of(row)
                conversation = zlib.crc32((opening or row.place).encode(errors="replace"))
                if conversation < self._share * 2**32 and (request := self._request(row, conversation)):
                    request.seconds = seconds
                    batched[joint] = request
                    yield request
        for joint in batched.keys() & lengths.keys():
            if isinstance(lengths[joint], int):
                batched[joint].prompt = batched[joint].prompt._replace(answer_tokens=lengths[joint])
        if lengths and not batched:
            self._left_out["are a batch's answers without their requests"] += len(lengths)

    def _time_of(self, row: Row) -> float | None:
        with contextlib.suppress(BadInputError):  # a request without a time still counts for the mix
            if (seconds := seconds_of(row)) is not None:
                self._times.append(seconds)
                return seconds
        return None

    def _request(self, row: Row, conversation: int) -> Logged | None:
        try:
            prompt = prompt_of(entry_in(row))
            prompt.text.encode()
        except NotOnlyTextError:
            self._left_out["hold a picture, a sound or a file"] += 1
        except (BadInputError, UnicodeError):
            self._left_out["are no chat or completion request"] += 1
        else:
            if any(prompt.user_turns):
                name = row.place.rpartition("/")[2] if len(self._tables) > 1 else row.place.rpartition(", ")[2]
                return Logged.model_construct(
                    name=name, prompt=prompt, conversation=conversation, label=self._label(row)
                )
            self._left_out["have no user's turn"] += 1
        return None

    def _label(self, row: Row) -> str:
        value: Any = row.fields
        for part in self._slice_by.split(".") if self._slice_by else []:
            holder = parsed(value)
            own = {column_name(key): item for key, item in holder.items()} if isinstance(holder, dict) else {}
            is_lifted = value is row.fields and column_name(part) in WRAPPERS and column_name(part) not in own
            value = value if is_lifted else own.get(column_name(part))
        return str(value)[:_LONGEST_LABEL] if isinstance(value, str | int | float) else ""

    def _split(self, requests: list[Logged]) -> tuple[list[tuple[int, tuple[str, ...]]], list[Prompt]]:
        """A conversation judges or calibrates, and never both. Any one of its requests stands for it."""
        places = defaultdict(list)
        for place, request in enumerate(requests):
            places[request.conversation].append(place)
        chosen = [own[conversation % len(own)] for conversation, own in sorted(places.items())[:_POOL]]
        if self._slice_by:
            slices = by_label([requests[place].label or "unlabelled" for place in chosen])
        else:
            slices = by_content([requests[place].prompt for place in chosen])
        judging = []
        calibrating = []
        seen: Counter[tuple[str, ...]] = Counter()
        for place, own_slices in zip(chosen, slices, strict=True):
            seen[own_slices] += 1
            if seen[own_slices] % _CALIBRATING:
                judging.append((place, own_slices))
            else:
                calibrating.append(requests[place].prompt)
        return judging, calibrating


def _opening(row: Row) -> str | None:
    """What the user first said, which every request of a conversation repeats. Every row is asked, so this is quick."""
    value = next((row.fields[name] for name in ("", *TEXT_COLUMNS, "input") if row.fields.get(name)), None)
    if not isinstance(turns := parsed(value) if isinstance(value, str) and value[:2] == "[{" else value, list):
        return None if value is None else str(value)
    opening = ""
    for turn in turns:
        if (
            isinstance(turn, dict)
            and turn.get("role", turn.get("from")) in ("user", "human")
            and len(opening) < _GREETING
        ):
            opening += str(turn.get("content", turn.get("value")))
    return opening
