"""This module reads a user's log of requests, groups them into conversations, and sorts those into slices.

Planning reads the log into memory. Opening the run writes it into the run's folder, where the stages read it.
"""

import filecmp
import functools
import itertools
import json
import math
import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pydantic import BaseModel

from quantstudy.config.scope import Scope
from quantstudy.config.study import Study
from quantstudy.config.tasks import TABLE_SUFFIXES
from quantstudy.data.documents import (
    REQUEST_COLUMNS,
    UnsendableError,
    count_in,
    entry_in,
    is_empty,
    other_api,
    read_entries,
    request_column,
    unwrapped,
)
from quantstudy.data.requests import Item, Prompt, RequestSet, by_content, by_label, prompt_of
from quantstudy.data.tables import MOST_BYTES, Row, TableFile, cell_value, column_name
from quantstudy.data.traces import BusyPeriod, Clock, busy_period, spread
from quantstudy.errors import BadInputError, suggest, writing_in
from quantstudy.files import digest, read_or_set_aside, suffix_of, user_path, write_atomically
from quantstudy.paths import OWNER_ONLY
from quantstudy.versions import METHOD

KEPT = ".log"  # in a run. Nothing in it is ever published
CALIBRATION = "log-calibration.jsonl"
_POOL = 4096  # conversations that may judge or calibrate
_CALIBRATING = 5  # one conversation in so many
_LONGEST_LABEL = 120
_FEWEST_FOR_A_MIX = 100
_CONVERSATION_BITS = 52
_TEMPLATE_TOKENS = 32  # that a chat template adds to each turn, at most
_DEFAULT_PROMPT_TOKENS = 512  # of a system prompt that the template itself holds
_NO_REQUEST = "are no chat or completion request"
_MALFORMED = "have a malformed message or tool call"
_PLACEHOLDERS = "hold far less text than their own counts of tokens"
# What vLLM's converter reads of a request to each API. Its other fields mean what they do in a chat request.
_CONVERTED_COLUMNS = {
    "anthropic": ("messages", "system", "tools", "tool choice", "stop sequences", "thinking", "output config"),
    "responses": ("input", "instructions", "tools", "tool choice", "text", "reasoning", "truncation"),
}

# From each request's API and body, to a chat request or None if it is invalid.
Converter = Callable[[list[tuple[str, dict[str, Any]]]], list[dict[str, Any] | None]]


class Logged(BaseModel):
    name: str  # its place in the file
    prompt: Prompt
    conversation: int
    label: str = ""
    seconds: float | None = None  # when it came


class Log(BaseModel):
    """The requests of a log or, of a large one, a sample of whole conversations."""

    requests: list[Logged]
    rows: int
    share: float
    left_out: dict[str, int]  # by the reason. Of a large log, estimated from the sample
    notes: list[str]
    judging: list[tuple[int, tuple[str, ...]]]  # a request of each conversation that may judge, and its slices
    calibration_share: list[int] = []  # a request of each conversation that calibrates
    busy: BusyPeriod | None  # of all its requests
    time_column: str | None = None

    @functools.cached_property
    def request_set(self) -> RequestSet:
        items = [Item(self.requests[place].name, self.requests[place].prompt, slices) for place, slices in self.judging]
        return RequestSet.of(items, is_users=True)

    def conversations(self, when_busy: bool = False) -> list[list[Prompt]]:
        """Groups the requests. With `when_busy`, those of the busy period stand for all, if the sample holds enough."""
        busy = [request for request in self.requests if when_busy and self.busy and self.busy.holds(request.seconds)]
        found = defaultdict(list)
        for request in busy if len(busy) >= _FEWEST_FOR_A_MIX else self.requests:
            found[request.conversation].append(request.prompt)
        return [sorted(prompts, key=lambda prompt: len(prompt.document)) for prompts in found.values()]

    @functools.cached_property
    def revision(self) -> str:
        return digest([[digest(request.prompt) for request in self.requests], self.busy and self.busy.model_dump()])

    @property
    def calibration_rows(self) -> list[dict[str, Any]]:
        prompts = (self.requests[place].prompt for place in self.calibration_share)
        return [prompt.body | {"response": prompt.answer} for prompt in prompts]


_in_memory: dict[str, Log] = {}  # by the name of the folder that keeps it


def read_log(scope: Scope, convert: Converter) -> str:
    """Reads the user's files into this process's memory, once. Returns where the run will keep them as they are."""
    study = scope.study
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files_of(study)]
    key = digest([stamps, study.slice_by, study.time_column, METHOD])
    if scope.kept_log:
        key = Path(scope.kept_log).parent.name
    if key not in _in_memory:
        _in_memory[key] = _Reader(study, convert).read()
    return str(scope.folder / KEPT / key / "log.json")


def keep_log(scope: Scope) -> None:
    """Writes the log that planning has read into the run, for the processes of its stages."""
    kept = Path(scope.kept_log or "")
    if (log := _in_memory.get(kept.parent.name)) and not read_or_set_aside(kept, Log.model_validate_json):
        with writing_in(scope.folder.parent, "Change `output_dir`."):
            kept.parents[1].mkdir(mode=OWNER_ONLY, parents=True, exist_ok=True)
            lines = [f"{json.dumps(row)}\n" for row in log.calibration_rows]
            write_atomically(kept.with_name(CALIBRATION), "".join(lines))
            write_atomically(kept, log.model_dump_json())


def forget_other_logs(scope: Scope) -> None:
    for folder in (scope.folder / KEPT).glob("*/"):
        if str(folder / "log.json") != scope.kept_log:
            shutil.rmtree(folder)


def log_of(scope: Scope) -> Log:
    kept = Path(str(scope.kept_log))
    if kept.parent.name not in _in_memory:
        _in_memory[kept.parent.name] = Log.model_validate_json(kept.read_bytes())
    return _in_memory[kept.parent.name]


def calibration_share(path: Path) -> list[Prompt]:
    """The conversations in a log's calibration file, which need not have been written yet."""
    log = _in_memory.get(path.parent.name)
    if not (log and log.calibration_share):
        return list(read_entries(path).items)
    return [entry_in(Row(str(path), row)) for row in log.calibration_rows]


def is_the_log(source: str, study: Study) -> bool:
    """Whether a path names the study's log, its folder, one of its files or a copy of one."""
    path = user_path(source).resolve()
    if path.is_file():
        return any(filecmp.cmp(path, file, shallow=False) for file in _files_of(study))
    return source == study.log or any(path == file.parent.resolve() for file in _files_of(study))


def _files_of(study: Study) -> list[Path]:
    given = user_path(str(study.log)).absolute()
    pattern = "*" if given.is_dir() else given.name
    files = [given] if given.is_file() else sorted((given if given.is_dir() else given.parent).glob(pattern))
    if files := [path for path in files if path == given or suffix_of(path) in TABLE_SUFFIXES]:
        return files
    raise BadInputError(
        f"{study.place('log')}there is no log at {study.log} (looked from {Path.cwd()}). Check the path."
    )


class _Conversations:
    """Tells which conversation a request belongs to: that of a request which it continues, or else a new one.

    A request is continued once. Any other that begins with it, as after a few-shot example, is a new conversation.
    """

    def __init__(self) -> None:
        generator = random.Random(0)
        # The numbers are random, so that those below a bound are a sample. The first is 0, and always sampled.
        self._numbers = itertools.chain([0], iter(lambda: generator.getrandbits(_CONVERSATION_BITS), None))
        self._open: dict[int, int] = {}  # by the hash of a request that nothing has continued yet
        self._awaited: dict[int, int] = {}  # by the hash of an earlier request, for logs with the newest first

    def join(self, turns: Any) -> int:
        *earlier, whole = _hashes_of_beginnings(turns)
        continued = next((beginning for beginning in reversed(earlier) if beginning in self._open), None)
        if continued is not None:
            conversation = self._open.pop(continued)
        elif whole in self._awaited:
            return self._awaited.pop(whole)
        else:
            conversation = next(self._numbers)
            self._awaited.update(dict.fromkeys(earlier, conversation))
        self._open[whole] = conversation
        return conversation


def _hashes_of_beginnings(turns: Any) -> list[int]:
    """A hash of the turns before each answer that a request holds, and then one of all its turns."""
    hashes = []
    so_far = 0
    has_question = False
    for turn in turns if isinstance(turns, list) else [turns]:
        fields = turn if isinstance(turn, dict) else {"role": "user", "content": turn}
        role = fields.get("role", fields.get("from"))
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list):  # clients move their marks for the cache from one part to the next
            content = "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
        is_question = role in ("user", "human", "tool")
        if has_question and not is_question:
            hashes.append(so_far)
        has_question = is_question
        so_far = hash((so_far, str(content)))
    return [*hashes, so_far]


class _Reader:
    """Reads a log in one pass, and keeps a sample of a large one. Its errors quote none of the log's text."""

    def __init__(self, study: Study, convert: Converter) -> None:
        self._slice_by = study.slice_by
        self._convert = convert
        self._left_out: Counter[str] = Counter()
        remedy = "`messages` or `prompt`. Save the requests as JSONL, one body a line."
        is_header = {*filter(None, REQUEST_COLUMNS), "request", "request body", "proxy server request"}.intersection
        self._tables = [TableFile(path, is_header, remedy, self._left_out) for path in _files_of(study)]
        self._path = self._tables[0].path
        self._file_numbers = {str(table.path): number for number, table in enumerate(self._tables, start=1)}
        self._time_column = study.time_column
        self._share = min(1, MOST_BYTES / max(1, sum(table.bytes for table in self._tables)))
        self._requests: dict[int, Logged] = {}  # the sample, by their number among all the log's requests
        self._unsendable: Counter[str] = Counter()  # of the sample, by the reason
        self._prompt_tokens: dict[int, int] = {}  # as the log counts them

    def read(self) -> Log:
        clock = self._read_rows()
        self._drop_placeholders()
        self._left_out.update({reason: round(count / self._share) for reason, count in self._unsendable.items()})
        requests = [request for _, request in sorted(self._requests.items())]
        if not requests:
            told = "; ".join(f"{count:,} {reason}" for reason, count in (+self._left_out).items()) or "it is empty"
            raise BadInputError(
                f"{self._path} has no request that a study can send ({told}). Each row needs `messages` or `prompt`. "
                "Give a file of lengths alone as a workload's `trace`."
            )
        if self._slice_by and not any(request.label for request in requests):
            fields = suggest(column_name(self._slice_by), list(self._tables[0].columns))
            raise BadInputError(f"No row of {self._path} has a value for `slice_by: {self._slice_by}`. {fields}")
        time_column, seconds = clock.times()
        del clock  # frees its memory, since finding the slices needs as much again
        pyarrow.default_memory_pool().release_unused()
        for number, request in self._requests.items():
            request.seconds = None if math.isnan(seconds[number]) else float(seconds[number])
        judging, calibrating = self._split(requests)
        return Log(
            requests=requests,
            rows=len(seconds),
            share=self._share,
            left_out=+self._left_out,
            notes=[note for table in self._tables for note in table.notes],
            judging=judging,
            calibration_share=calibrating,
            busy=busy_period(spread(seconds[~np.isnan(seconds)])),
            time_column=time_column,
        )

    def _read_rows(self) -> Clock:
        """Samples whole conversations. Returns a clock that has seen every request, even one that cannot be sent."""
        clock = Clock(self._path, self._time_column)
        conversations = _Conversations()
        foreign = []
        for row in (unwrapped(row) for table in self._tables for row in table.rows()):
            if not (column := request_column(row)):
                self._left_out[_NO_REQUEST] += 1
                continue
            number = len(clock.places)
            clock.note(row)
            conversation = conversations.join(row.fields[column])
            if conversation < self._share * 2**_CONVERSATION_BITS:
                if api := other_api(row, column):
                    foreign.append((api, row, number, conversation))
                else:
                    self._keep(row, number, conversation, functools.partial(_prompt_in, row, column))
        chats = self._convert([(api, _body_for(api, row)) for api, row, _, _ in foreign]) if foreign else []
        for (api, row, number, conversation), chat in zip(foreign, chats, strict=True):
            self._keep(row, number, conversation, functools.partial(_converted_prompt, row, api, chat))
        return clock

    def _keep(self, row: Row, number: int, conversation: int, read_prompt: Callable[[], Prompt]) -> None:
        """Adds a request to the sample, or counts why it cannot be sent."""
        try:
            prompt = read_prompt()
            self._prompt_tokens[number] = count_in(row, "prompt tokens", "input tokens") or 0
        except BadInputError as error:
            self._unsendable[error.reason if isinstance(error, UnsendableError) else _MALFORMED] += 1
            return
        path, _, name = row.place.rpartition(", ")
        if len(self._tables) > 1:  # by its number, since items are published and a file's name may be private
            name = f"file {self._file_numbers[path]}, {name}"
        label = _label_of(row, self._slice_by) if self._slice_by else ""
        self._requests[number] = Logged.model_construct(
            name=name, prompt=prompt, conversation=conversation, label=label
        )

    def _drop_placeholders(self) -> None:
        """Leaves out requests for which the log counts more tokens than their bytes and a chat template could make."""
        prompts = {number: self._requests[number].prompt for number, count in self._prompt_tokens.items() if count}
        counts_of_text = defaultdict(set)
        for number, prompt in prompts.items():
            counts_of_text[hash(prompt.text)].add(self._prompt_tokens[number])
        for number, prompt in prompts.items():
            most = len(prompt.text.encode()) + _TEMPLATE_TOKENS * (1 + len(prompt.user_turns))
            if len(counts_of_text[hash(prompt.text)]) == 1:  # a template's system prompt adds as many each time
                most += _DEFAULT_PROMPT_TOKENS
            if self._prompt_tokens[number] > most:
                del self._requests[number]
                self._unsendable[_PLACEHOLDERS] += 1
        if self._unsendable[_PLACEHOLDERS] > len(self._requests):
            raise BadInputError(
                f"The prompts in {self._path} are placeholders or were shortened: they {_PLACEHOLDERS}. Give a log "
                "with whole requests, or time this one's lengths with `workloads: [{name: logged, trace: FILE}]`."
            )

    def _split(self, requests: list[Logged]) -> tuple[list[tuple[int, tuple[str, ...]]], list[int]]:
        """Divides the conversations into those that judge and those that calibrate. One request stands for each."""
        conversations = defaultdict(list)
        for place, request in enumerate(requests):
            conversations[request.conversation].append(place)
        chosen: dict[int, int] = {}  # places, by the hash of their text
        for conversation, places in sorted(conversations.items()):
            by_text = {_hashes_of_beginnings(requests[place].prompt.document)[-1]: place for place in places}
            if new := [text for text in by_text if text not in chosen]:
                drawn = new[conversation % len(new)]  # a conversation's number is random
                chosen[drawn] = by_text[drawn]
            if len(chosen) == _POOL:
                break
        if self._slice_by:
            slices = by_label([requests[place].label or "unlabelled" for place in chosen.values()])
        else:
            slices = by_content([requests[place].prompt for place in chosen.values()])
        judging = {}
        calibrating = []
        seen: Counter[tuple[str, ...]] = Counter()
        for (text, place), names in zip(chosen.items(), slices, strict=True):
            seen[names] += 1
            if seen[names] % _CALIBRATING:
                judging[text] = (place, names)
            else:
                calibrating.append(place)
        beginnings = {place: _hashes_of_beginnings(requests[place].prompt.document) for place in calibrating}
        return list(judging.values()), [place for place in calibrating if judging.keys().isdisjoint(beginnings[place])]


def _label_of(row: Row, column: str) -> str:
    value = row.nested(column_name(column))
    label = str(value).strip() if isinstance(value, str | int | float) else ""
    return label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}… {digest(label)[:6]}"


def _prompt_in(row: Row, column: str, may_end_with_answer: bool = True) -> Prompt:
    """Reads the request in a row of a log, and refuses one that cannot be sent as it was."""
    entry = entry_in(row, column, strict=True)
    if column == "messages" and isinstance(entry.document, str):
        raise UnsendableError(row.place, _MALFORMED)
    prompt = prompt_of(entry) if may_end_with_answer else entry
    if not any(prompt.user_turns):
        raise UnsendableError(row.place, "have no user's turn")
    return prompt


def _body_for(api: str, row: Row) -> dict[str, Any]:
    given = {name: row.fields[name] for name in _CONVERTED_COLUMNS[api] if not is_empty(row.fields.get(name))}
    texts = ("input", "instructions")  # a prompt that is itself JSON stays text
    return {name.replace(" ", "_"): value if name in texts else cell_value(value) for name, value in given.items()}


def _converted_prompt(row: Row, api: str, chat: dict[str, Any] | None) -> Prompt:
    if row.fields.get("previous response id"):
        raise UnsendableError(row.place, "continue a response that only their server had stored")
    if chat is None:
        raise UnsendableError(row.place, f"vLLM refuses as requests to its `{api}` API")
    fields = {name: value for name, value in row.fields.items() if name not in _CONVERTED_COLUMNS[api]}
    fields |= {column_name(name): value for name, value in chat.items() if not is_empty(value)}
    is_prefilled = any(turn["role"] == "assistant" for turn in fields.get("messages", [])[-1:])
    return _prompt_in(Row(row.place, fields), "messages", may_end_with_answer=not is_prefilled)
