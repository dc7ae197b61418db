"""Scores on requests whose true divergence is known."""

import functools

import numpy as np
from helpers.made_up_runs import record_of
from quantstudy.analysis.closeness import BEHAVIOURS, assess, looks_at
from quantstudy.analysis.looks import GrowingTask, next_step
from quantstudy.config.loader import check_study
from quantstudy.data.requests import Item, Prompt, RequestSet
from quantstudy.runs.records import Divergence, OwnAnswers, TaskScore

STUDY = check_study({"model": "any"})


@functools.cache
def sliced(slices, size=1000):
    """The slice `0` has a tenth of the log, unless it is the only one, and the others share the rest."""
    names = ["0" if slices == 1 or number < size / 10 else str(1 + number % (slices - 1)) for number in range(size)]
    return RequestSet.of([Item(str(number), Prompt(""), (name,)) for number, name in enumerate(names)], is_users=True)


def own_score(requests, kl, tokens=None, faults=None, reference_faults=None, looks=1, seconds=0):
    """On the first requests, as many as `kl` has means. `faults` says of a behaviour which answers have it."""
    count = len(kl)
    items = requests.items[:count]
    tokens = np.full(count, 50) if tokens is None else tokens

    def behaviours(faults):
        found = {name: np.asarray((faults or {}).get(name, [False] * count))[:count] for name in BEHAVIOURS}
        shares = {name: (found[name] ^ (own.good_side > 0)).astype(float).tolist() for name, own in BEHAVIOURS.items()}
        return shares | {"answer_tokens": tokens.tolist()}

    own = OwnAnswers(
        is_users=requests.is_users,
        asked=count,
        covering=requests.covering,
        sizes=requests.sizes,
        slices=[list(item.slices) for item in items],
        alike=[requests.mixes[item.slices] for item in items],
        behaviours=behaviours(faults),
        reference_behaviours=behaviours(reference_faults),
        ended=count,
    )
    names = [item.name for item in items]
    spread = {"median": (0, 0, 0), "p99": (0, 0, 0), "top1_agreements": tokens}
    divergence = Divergence(items=names, tokens=tokens, kl=np.multiply(kl, tokens), **spread)
    settings = {"metrics": [], "num_fewshot": None, "chat_template": True, "looks": looks, "seconds": seconds}
    return TaskScore(
        task="log", entry="log", items=names, available=len(requests.items), divergence=divergence, own=own, **settings
    )


def next_look(requests, score, study):
    """How many requests a scheme with this score is judged on next, if any."""
    task = GrowingTask("log", [len(requests.items)], "requests", "log", requests.covering)
    step = next_step([task], record_of([score] if score else []), record_of([]), study, reference_is_up=True)
    return step and step.limit


def simulate(slices, first_kl, other_kl, generator, share_of_margins=0.0):
    """Takes a scheme through its looks. Gives `passes`, `outside` or `open`, and the requests that it used.

    `first_kl` is the true one of the slice `0`. A request's KL is skewed, with a spread of 70% of the mean, and takes
    0.3 s. The reference has each fault in a twentieth of its answers, and the scheme more by this share of the margin.
    """
    requests = sliced(slices)
    size = len(requests.items)
    means = np.array([first_kl if item.slices == ("0",) else other_kl for item in requests.items])
    kl = means * generator.lognormal(-0.2, np.sqrt(0.4), size)
    tokens = generator.integers(8, 65, size)
    theirs = {name: generator.random(size) < 0.05 for name in BEHAVIOURS}
    ours = {name: generator.random(size) < 0.05 + share_of_margins * own.margin for name, own in BEHAVIOURS.items()}
    looks = looks_at(size, requests.covering)
    score = None
    while count := next_look(requests, score, STUDY):
        score = own_score(requests, kl[:count], tokens[:count], ours, theirs, len(looks), 0.3 * count)
    found = assess(score, STUDY.accuracy_budget)
    return "outside" if found.is_outside else "passes" if found.can_pass else "open", len(score.items)
