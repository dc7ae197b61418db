"""A log's requests as they are timed: whole, in a seeded order in which each conversation goes on turn by turn."""

import random
from typing import NamedTuple

from quantstudy.data.prompts import Prompt

_BETWEEN_TURNS = 16  # conversations that begin while one waits for its user


class Replayed(NamedTuple):
    prompt: Prompt
    lap: int  # through a log that is shorter than the block
    after: Prompt | None  # whose prefix a server would hold, if that is no request of this block


class LogReplay:
    def __init__(self, conversations: list[list[Prompt]], seed: int) -> None:
        conversations = random.Random(seed).sample(conversations, len(conversations))
        places = [(rank, turn) for rank, own in enumerate(conversations) for turn in range(len(own))]
        self._conversations = conversations
        self._places = sorted(places, key=lambda place: place[0] + _BETWEEN_TURNS * place[1])

    def stretch(self, start: int, count: int) -> list[Replayed]:
        """The first request follows some other, from which a shared system prompt would be in the cache."""
        numbered = [divmod(start % len(self._places) + index, len(self._places)) for index in range(count)]
        sent = {self._places[place] for _, place in numbered}
        replayed = []
        for index, (lap, place) in enumerate(numbered):
            rank, turn = self._places[place]
            before = (rank, turn - 1) if turn else self._places[place - 1] if not index else None
            is_due = before and before not in sent and (before[0] != rank or before[1] < turn)
            after = self._conversations[before[0]][before[1]] if before and is_due and not lap else None
            replayed.append(Replayed(self._conversations[rank][turn], lap, after))
        return replayed
