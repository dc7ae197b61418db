"""Scoring a scheme on a set of requests, by the reference's own answers to them.

The reference answers, the scheme reads those answers, which gives its KL, and then generates its own.
"""

import math
import re

import numpy as np

from quantstudy.accuracy.answers import Likelihood, Reply, behaviours_of
from quantstudy.accuracy.passages import Passage, divergence_of, in_threads, score_missing, sketches_for
from quantstudy.accuracy.replies import Draw, Replies, passage_of, request_set
from quantstudy.analysis.closeness import FIRST_LOOK, assess
from quantstudy.config.tasks import Task
from quantstudy.data.requests import Item, said_in
from quantstudy.files import digest
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Behaviours, OwnAnswers, TaskScore, Texts
from quantstudy.serving.server import Server

_READ_BACK = 12
_EXAMPLES = 3
_HARDLY = math.log(100)
_SHOWN_CHARACTERS = 2000  # of a request's end


class RequestPass:
    """One scheme on the first `count` requests of a task. Nothing that the run has an answer to is asked again."""

    def __init__(self, run: Run, scheme: str, task: Task, count: int, looks: int) -> None:
        self._run = run
        self._plan = plan = run.plan
        self._scheme = scheme
        self._task = task
        self._looks = looks
        self._requests = request_set(task, plan)
        self._items = self._requests.items[:count]
        self._theirs = Replies(run, str(plan.reference), task)
        self._ours = self._theirs if plan.predicts_like_reference(scheme) else Replies(run, scheme, task)
        self._read: dict[str, Passage] = {}
        self._has_generated = False

    def answer(self, reference: Server) -> None:
        """The reference answers, and sketches its predictions. Where it could call a tool, it answers twice."""
        draws = [Draw(item) for item in self._items] + list(map(self._compared, self._items))
        self._theirs.generate(reference.endpoint, draws)
        passages = [passage_of(self._theirs[Draw(item)]) for item in self._answered()]
        sketches = sketches_for(self._run, reference, self._task.name)
        score_missing(reference.endpoint, passages, self._theirs.answers, sketches)
        self._has_generated = self._ours is self._theirs

    @property
    def refusal_of_all(self) -> str | None:
        """The reference's words, if it has refused every request."""
        if self._answered():
            return None
        words = str(self._theirs[Draw(self._items[0])].refusal)
        if self._plan.study.has_private_log:  # the server repeats a request only in quotes or brackets
            words = re.split(r"""(?<!\w)[\\'"{\[]""", words.partition('"message":"')[2] or words)[0]
        return words

    def read(self, server: Server) -> None:
        """The scheme reads the reference's answers, each after the prompt that its own server makes of the request."""
        sketches = sketches_for(self._run, server, self._task.name)
        if not sketches:
            return
        items = [item for item in self._answered() if passage_of(self._theirs[Draw(item)]).key in sketches.places]

        def passage_for(item: Item) -> Passage:
            return self._ours.after_own_prompt(server.endpoint, item, self._theirs[Draw(item)])

        passages = list(in_threads(passage_for, items, self._plan.scoring_concurrency))
        score_missing(server.endpoint, passages, self._ours.answers, sketches)
        self._read = {item.name: passage for item, passage in zip(items, passages, strict=True)}

    def generate(self, server: Server) -> None:
        """The scheme answers too, unless what it has read is enough to keep it from passing.

        If it is outside the budget, it answers only its worst requests, to show them. While its KL is undecided and
        its items grow, it answers only the first.
        """
        budget = self._plan.study.accuracy_budget
        items = self._answered()
        found = assess(self.score(), budget) if budget else None
        is_outside = bool(found and found.is_outside)
        if is_outside:
            items.sort(key=lambda item: -np.mean(self._ours.likelihood(self._read[item.name]).kl))
            items = items[:_EXAMPLES]
        elif found and self._looks > 1 and not found.is_kl_within:
            items = items[:FIRST_LOOK]
        draws = list(map(self._compared, items))
        self._ours.generate(server.endpoint, draws, 0 if is_outside else _READ_BACK)
        self._has_generated = not is_outside

    def score(self) -> TaskScore:
        ours, theirs, requests = self._ours, self._theirs, self._requests
        items = self._answered()
        ended = [item for item in items if theirs[Draw(item)].is_finished]
        endings = [
            (theirs.likelihood(passage_of(theirs[Draw(item)])), ours.likelihood(self._read[item.name]))
            for item in ended
            if self._read
        ]
        answers = OwnAnswers(
            is_users=requests.is_users,
            asked=len(self._items),
            covering=requests.covering,
            sizes=requests.sizes,
            slices=[list(item.slices) for item in items],
            alike=[requests.mixes[item.slices] for item in items],
            behaviours=self._behaviours(ours) if self._has_generated else {},
            reference_behaviours=self._behaviours(theirs) if self._has_generated and ours is not theirs else {},
            other_prompts=sum(bool(passage.stands_for) for passage in self._read.values()),
            ended=len(ended),
            would_not_end=sum(_lacks_its_end(*pair) for pair in endings),
        )
        return TaskScore(
            task=self._task.name,
            entry=self._task.name,
            items=[item.name for item in items],
            digests=self._digests(items),
            available=len(requests.items),
            looks=self._looks,
            tokens=sum(len(passage_of(theirs[Draw(item)]).tokens) for item in items),
            metrics=[],
            num_fewshot=None,
            chat_template=bool(self._task.chat_template),
            divergence=divergence_of({name: [ours.likelihood(passage)] for name, passage in self._read.items()}),
            own=answers,
        )

    def texts(self) -> Texts:
        items = {
            item.name: {
                "request": _as_read(item)[-_SHOWN_CHARACTERS:],
                "answer": _as_said(self._ours.get(self._compared(item))),
                "reference_answer": _as_said(self._theirs.get(self._compared(item))),
            }
            for item in self._items
        }
        return Texts(scheme=self._scheme, task=self._task.name, items=items)

    def _digests(self, items: list[Item]) -> list[str]:
        """A digest of each request. A private log's are salted with its first requests, so none confirms a guess."""
        if not self._plan.study.has_private_log:
            return [digest(item.prompt.body)[:8] for item in items]
        salt = digest([item.prompt.body for item in self._requests.items[:FIRST_LOOK]])
        return [digest([salt, item.prompt.body])[:8] for item in items]

    def _compared(self, item: Item) -> Draw:
        """The draw whose behaviour is compared. With tools it is a second one, so the reference can differ too."""
        return Draw(item, int(self._plan.parses_calls and "tools" in item.prompt.options))

    def _answered(self) -> list[Item]:
        answered = [item for item in self._items if (reply := self._theirs.get(Draw(item))) and reply.token_ids]
        return [item for item in answered if item.name in self._read] if self._read else answered

    def _behaviours(self, replies: Replies) -> Behaviours:
        """Each behaviour's value for each item, which is None where the scheme has not generated an answer."""
        found = []
        for item in self._answered():
            reply = replies.get(self._compared(item))
            first = self._theirs[Draw(item)]
            found.append(behaviours_of(reply, item.prompt, first, self._plan.parses_calls) if reply else {})
        return {name: [values.get(name) for values in found] for name in (found[0] if found else [])}


def _lacks_its_end(theirs: Likelihood, ours: Likelihood) -> bool:
    """Whether the token that ends an answer has become most unlikely, and the rest of the answer has not."""
    drop = theirs.last_logprob - ours.last_logprob
    return drop > max(_HARDLY, 0.8 * (theirs.logprob - ours.logprob))


def _as_read(item: Item) -> str:
    document = item.prompt.document
    if isinstance(document, str):
        return document
    return "\n\n".join(f"{turn['role']}: {said_in(turn)}" for turn in document)


def _as_said(reply: Reply | None) -> str | None:
    if not reply:
        return None
    calls = [f"{call.name}({call.arguments})" for call in reply.calls]
    return "\n".join(filter(None, [reply.refusal, reply.reasoning, reply.content, *calls]))
