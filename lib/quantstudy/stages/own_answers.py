"""Judging a group's schemes on the reference's own answers, for measure.ipynb."""

import json
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pandas as pd

from quantstudy.accuracy.answers import Likelihood, Reply
from quantstudy.accuracy.behaviours import behaviours_of
from quantstudy.accuracy.job import sketches_for
from quantstudy.accuracy.passages import Passage, divergence_of
from quantstudy.accuracy.replies import Draw, Replies, passage_of
from quantstudy.accuracy.request_sets import request_set
from quantstudy.analysis.closeness import assess, looks_at, slice_kl, worst_slice
from quantstudy.analysis.evidence import next_look
from quantstudy.clock import awake_seconds
from quantstudy.config.tasks import Task
from quantstudy.data.slices import Item, RequestSet
from quantstudy.data.turns import said_in
from quantstudy.files import digest, write_atomically
from quantstudy.planning.estimates.lengths import scoring_concurrency
from quantstudy.runs.done import Done
from quantstudy.runs.records import Behaviours, Failure, OwnAnswers, Scores, TaskScore, VariantKey
from quantstudy.serving.server import Server
from quantstudy.stages.measure import ALL_REFUSED, Measurement
from quantstudy.stages.scoring_order import has_to_go_ahead, reference_server, unscored_servers

_READ_BACK = 12
_EXAMPLES = 3
_HARDLY = math.log(100)
_SHOWN_CHARACTERS = 2000  # of a request's end


@dataclass
class Look:
    """One scheme on the first requests of one task."""

    key: VariantKey
    task: Task
    requests: RequestSet
    count: int
    looks: int
    read: dict[str, Passage] = field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return self.requests.items[: self.count]


class Judge:
    """Each step does only what the run lacks, and a server that fails drops out."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._run = measurement.run
        self._plan = measurement.plan
        self._concurrency = scoring_concurrency(self._plan.study, self._plan.machine)
        self._replies: dict[tuple[str, str], Replies] = {}
        self._began = 0.0

    def looks(self) -> Iterator[Look]:
        """The reference first. With `limit: auto`, a scheme gets larger looks until it is decided or out of time."""
        tasks = [task for task in self._plan.study.tasks if task.is_requests and self._plan.reference]
        for key in unscored_servers(self._measurement):
            for task in tasks:
                requests = request_set(task, self._plan.study)
                sizes = self._sizes(task, requests)
                count = 0
                while key in self._measurement.servers and (following := self._next(key, task, sizes, count)) > count:
                    count = following
                    yield Look(key, task, requests, count, len(sizes))

    def answer(self, look: Look) -> None:
        """The reference answers, and sketches its predictions. Where it could call a tool, it answers twice."""
        reference = reference_server(self._measurement)
        stored = self._stored(str(self._plan.reference), look.task)
        if not reference or (stored and stored.own and stored.own.asked >= look.count and look.key != reference):
            return
        replies = self._of(reference.scheme, look.task)

        def work(server: Server) -> None:
            draws = dict.fromkeys((place, 0) for place in range(len(look.items)))
            draws |= dict.fromkeys((place, self._compared(item).number) for place, item in enumerate(look.items))
            replies.generate(
                server.endpoint, [Draw(look.items[place], number) for place, number in draws], self._concurrency
            )
            passages = [passage_of(replies[Draw(item)]) for item in self._answered(look)]
            if not passages:
                self._measurement.give_up(self._all_refused(server, replies[Draw(look.items[0])]))
                return
            replies.read(server.endpoint, passages, sketches_for(self._run, self._plan, server, look.task.name))
            self._store(Look(reference, look.task, look.requests, look.count, look.looks), has_generated=True)

        self._attempt(reference, look, "answering", work)

    def read(self, look: Look) -> None:
        """The candidate reads those answers, each after the prompt that its own server makes of the request."""
        theirs = self._of(str(self._plan.reference), look.task)
        ours = self._of(look.key.scheme, look.task)

        def work(server: Server) -> None:
            if sketches := sketches_for(self._run, self._plan, server, look.task.name):
                items = [item for item in self._answered(look) if passage_of(theirs[Draw(item)]).key in sketches.places]
                with ThreadPoolExecutor(self._concurrency) as threads:
                    passages = list(
                        threads.map(
                            lambda item: ours.after_own_prompt(server.endpoint, item, theirs[Draw(item)]), items
                        )
                    )
                ours.read(server.endpoint, passages, sketches)
                look.read = {item.name: passage for item, passage in zip(items, passages, strict=True)}

        if ours is not theirs:
            self._attempt(look.key, look, "reading", work)

    def generate(self, look: Look) -> None:
        """The candidate answers too. One that is outside already answers only its worst requests, to show them."""
        ours = self._of(look.key.scheme, look.task)
        budget = self._plan.study.accuracy_budget

        def work(server: Server) -> None:
            items = self._answered(look)
            is_outside = bool(budget and assess(self._score(look, has_generated=False), budget).is_outside)
            if is_outside:
                items.sort(key=lambda item: -pd.Series(ours.likelihood(look.read[item.name]).kl).mean())
            draws = list(map(self._compared, items[:_EXAMPLES] if is_outside else items))
            ours.generate(server.endpoint, draws, self._concurrency, 0 if is_outside else _READ_BACK)
            self._store(look, has_generated=not is_outside)

        if ours is not self._of(str(self._plan.reference), look.task):
            self._attempt(look.key, look, "generating", work)

    def table(self) -> pd.DataFrame:
        rows = [
            (scores.scheme, task.task, len(task.items), *kl, (worst_slice(task) or [None])[0])
            for scores in self._run.scores().values()
            for task in scores.tasks
            if task.own
            and scores.scheme in self._measurement.group.schemes
            and (kl := slice_kl(task, among=task.looks))
        ]
        return pd.DataFrame(rows, columns=["scheme", "task", "requests", "kl", "low", "high", "worst slice"])

    def _all_refused(self, server: Server, first: Reply) -> Failure:
        words = str(first.refusal)
        if self._plan.study.has_private_log:  # the server repeats a request only in quotes or brackets
            words = re.split(r"""(?<!\w)[\\'"{\[]""", words.partition('"message":"')[2] or words)[0]
        return Failure(
            stage="scoring",
            error=words,
            meaning=ALL_REFUSED,
            remedy="Mend the requests, or the `engine_args` or context that they need, and run the study again.",
            log=str(server.log),
        )

    def _sizes(self, task: Task, requests: RequestSet) -> list[int]:
        limit = self._plan.limit_of(task)
        size = len(requests.items)
        return looks_at(size, requests.covering) if limit == "auto" else [min(limit or size, size)]

    def _next(self, key: VariantKey, task: Task, sizes: list[int], last: int) -> int:
        """The size of the next look, or 0."""
        plan = self._plan
        done = Done(scores=self._run.scores().values())
        stored = self._stored(key.scheme, task)
        asked = stored.own.asked if stored and stored.own else 0
        is_reference = key == reference_server(self._measurement)
        if plan.limit_of(task) != "auto":
            wanted = max(asked, sizes[0]) if task.name in done.unscored(key.scheme, plan) else 0
        elif count := plan.study.found.repeats.get(key.scheme, {}).get(task.name):
            wanted = min(count, sizes[-1])
        elif not is_reference:
            wanted = next_look(stored, sizes, plan.study) or 0
        elif not last:
            wanted = max(asked, sizes[0])  # which restores any answers that the run has lost
        else:
            wanted = next((size for size in sizes if size > asked), 0)
            has_time = stored and stored.seconds * wanted / asked <= plan.study.accuracy_seconds
            wanted = wanted if has_time and has_to_go_ahead(self._measurement, done) else 0
        theirs = self._stored(str(plan.reference), task)
        can_be_had = reference_server(self._measurement) or (theirs and theirs.own and theirs.own.asked >= wanted)
        return wanted if can_be_had else 0

    def _attempt(self, key: VariantKey, look: Look, doing: str, work: Callable[[Server], None]) -> None:
        self._measurement.announce(
            "scoring", f"scoring on {look.task.name}: {key.scheme} is {doing}, {look.count:,} requests"
        )
        if doing != "generating":
            self._began = awake_seconds()
        self._measurement.attempt(key, "scoring", lambda key: work(self._measurement.servers[key]))

    def _of(self, scheme: str, task: Task) -> Replies:
        key = (self._plan.cache_keys.predictions[scheme], task.name)
        if key not in self._replies:
            self._replies[key] = Replies(self._run, self._plan, scheme, task)
        return self._replies[key]

    def _stored(self, scheme: str, task: Task) -> TaskScore | None:
        scores = Done(scores=self._run.scores().values()).scores_for(scheme, self._plan)
        return scores.task(task.name) if scores else None

    def _compared(self, item: Item) -> Draw:
        return Draw(item, int(self._plan.parses_calls and "tools" in item.prompt.options))

    def _answered(self, look: Look) -> list[Item]:
        theirs = self._of(str(self._plan.reference), look.task)
        answered = [item for item in look.items if (reply := theirs.get(Draw(item))) and reply.token_ids]
        return [item for item in answered if item.name in look.read] if look.read else answered

    def _behaviours(self, look: Look, scheme: str) -> Behaviours:
        ours = self._of(scheme, look.task)
        theirs = self._of(str(self._plan.reference), look.task)
        found = [
            behaviours_of(ours[self._compared(item)], item.prompt, theirs[Draw(item)], self._plan.parses_calls)
            for item in self._answered(look)
        ]
        return {name: [values[name] for values in found] for name in (found[0] if found else [])}

    def _score(self, look: Look, has_generated: bool) -> TaskScore:
        reference = str(self._plan.reference)
        ours = self._of(look.key.scheme, look.task)
        theirs = self._of(reference, look.task)
        items = self._answered(look)
        ended = [item for item in items if theirs[Draw(item)].is_finished]
        pairs = [
            (theirs.likelihood(passage_of(theirs[Draw(item)])), ours.likelihood(look.read[item.name]))
            for item in ended
            if look.read
        ]
        own = OwnAnswers(
            is_users=look.requests.is_users,
            asked=look.count,
            covering=look.requests.covering,
            sizes=look.requests.sizes,
            slices=[list(item.slices) for item in items],
            alike=[look.requests.mixes[item.slices] for item in items],
            behaviours=self._behaviours(look, look.key.scheme) if has_generated else {},
            reference_behaviours=self._behaviours(look, reference) if has_generated and ours is not theirs else {},
            other_prompts=sum(bool(passage.stands_for) for passage in look.read.values()),
            ended=len(ended),
            would_not_end=sum(_lacks_its_end(*pair) for pair in pairs),
        )
        return TaskScore(
            task=look.task.name,
            entry=look.task.name,
            items=[item.name for item in items],
            digests=[digest(item.prompt.body)[:8] for item in items] if not self._plan.study.has_private_log else [],
            available=len(look.requests.items),
            looks=look.looks,
            tokens=sum(len(passage_of(theirs[Draw(item)]).tokens) for item in items),
            metrics=[],
            num_fewshot=None,
            chat_template=bool(look.task.chat_template),
            divergence=divergence_of({name: [ours.likelihood(passage)] for name, passage in look.read.items()}),
            own=own,
        )

    def _store(self, look: Look, has_generated: bool) -> None:
        plan = self._plan
        score = self._score(look, has_generated)
        earlier = self._stored(look.key.scheme, look.task)
        seconds = awake_seconds() - self._began
        score.seconds = seconds + (earlier.seconds if earlier else 0)
        score.newly_scored = len(score.items) - len(earlier.items if earlier else [])
        self._write_texts(look)
        stored = Done(scores=self._run.scores().values()).scores_for(look.key.scheme, plan)
        blank = Scores(**look.key._asdict(), context_length=plan.context_length, add_bos=False, tasks=[])
        scores = (stored or blank).with_tasks([score], seconds, [task.name for task in plan.study.tasks])
        if (limit := plan.limit_of(look.task)) != "auto":
            scores.limits[look.task.name] = None if look.count == score.available else max(limit or 0, look.count)
        self._run.save(scores.model_copy(update=look.key._asdict()))

    def _write_texts(self, look: Look) -> None:
        ours = self._of(look.key.scheme, look.task)
        theirs = self._of(str(self._plan.reference), look.task)
        texts = {
            item.name: {
                "request": _as_read(item)[-_SHOWN_CHARACTERS:],
                "answer": _as_said(ours.get(self._compared(item))),
                "reference_answer": _as_said(theirs.get(self._compared(item))),
            }
            for item in look.items
        }
        write_atomically(self._run.texts(look.key.scheme, look.task.name), json.dumps(texts))


def _lacks_its_end(theirs: Likelihood, ours: Likelihood) -> bool:
    """Whether the token that ends an answer has become most unlikely, and the rest of the answer has not."""
    drop = theirs.last_logprob - ours.last_logprob
    return drop > max(_HARDLY, 0.8 * (theirs.logprob - ours.logprob))


def _as_read(item: Item) -> str:
    document = item.prompt.document
    return (
        document if isinstance(document, str) else "\n\n".join(f"{turn['role']}: {said_in(turn)}" for turn in document)
    )


def _as_said(reply: Reply | None) -> str | None:
    if not reply:
        return None
    calls = [f"{call.name}({call.arguments})" for call in reply.calls]
    return "\n".join(filter(None, [reply.refusal, reply.reasoning, reply.content, *calls]))


def judge_on_own_answers(measurement: Measurement) -> None:
    judge = Judge(measurement)
    for look in judge.looks():
        judge.answer(look)
        judge.read(look)
        judge.generate(look)
