"""What a server answered to each request, kept in the run so that a longer study asks only for what is new."""

from pathlib import Path

from pydantic import TypeAdapter

from quantstudy.files import digest, own_files, read_or_set_aside, write_atomically
from quantstudy.runs.records import Record


class Likelihood(Record):
    """A passage's score and, at the positions that were compared, its divergence from the reference."""

    logprob: float
    is_greedy: bool
    kl: list[float] = []
    top1_agreements: int = 0
    last_logprob: float = 0


class Generation(Record):
    text: str
    tokens: int
    thinking_tokens: int = 0  # among those
    lost_prompt: bool
    was_cut_off: bool


class Call(Record):
    name: str
    arguments: str


class Reply(Record):
    """To a whole request."""

    refusal: str | None  # the server's words
    prompt_ids: list[int] = []
    token_ids: list[int] = []
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    is_finished: bool = False
    decode_kl: float | None = None  # between its tokens' probabilities as generated and as read back
    rendered: str = ""  # a digest of the prompt, as the server's template gives it


Answer = Likelihood | Generation | Reply
_FILE = TypeAdapter(dict[str, Answer], config={"ser_json_inf_nan": "constants"})


class Answers(dict[str, Answer]):
    """One model's answers on one entry of `tasks`, by a digest of the request. Each batch adds a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_number = 0
        for file in own_files(folder, r"\d+-[0-9a-f]+\.json"):
            self.update(read_or_set_aside(file, _FILE.validate_json) or {})
            self._next_number = int(file.name.partition("-")[0]) + 1

    def add(self, answers: dict[str, Answer]) -> None:
        # Numbered, so that an answer that was asked for again replaces the earlier one.
        file = self._folder / f"{self._next_number:06d}-{digest(list(answers))}.json"
        write_atomically(file, _FILE.dump_json(answers))
        self._next_number += 1
        self.update(answers)
