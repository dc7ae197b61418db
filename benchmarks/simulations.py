"""Do the procedures keep their error rates when they stop early? Every trial is seeded."""

import math

import numpy as np
from common import options
from helpers.made_up_runs import simulate_auto, simulate_early_stopping

ALLOWED = -math.log(0.99)  # nats a word, at a recovery of 99%


def recommended(share_of_allowed: float, **settings: object) -> tuple[float, float]:
    """How often a scheme with this loss may be served, and the items that it takes on average."""
    generator = np.random.default_rng(0)
    trials = [simulate_auto(share_of_allowed * ALLOWED, generator, **settings) for _ in range(chosen.trials)]
    grades, items = zip(*trials, strict=True)
    return float(np.isin(grades, ["shown", "no-loss-found"]).mean()), float(np.mean(items))


def fixed_sample_with(power: float) -> int:
    """The fewest items, in steps of 5%, that recommend a scheme with half the allowed loss as often."""
    items = chosen.items // 2
    while recommended(0.5, items=items, in_steps=False)[0] < power:
        items = round(1.05 * items)
    return items


chosen = options(__doc__, trials=2000, items=800)
print(f"`limit: auto` on a perplexity task of {chosen.items} passages:")
outcomes = {share: recommended(share, items=chosen.items) for share in (0, 0.5, 1.01, 2, 10)}
for share, (rate, items) in outcomes.items():
    print(f"  {share} times the allowed loss: recommended in {rate:.1%} of trials, after {items:.0f} items on average")
print(f"  A fixed sample with that power at half the allowed loss has {fixed_sample_with(outcomes[0.5][0])} items")

for noise in (0.01, 0.03, 0.05, 0.1):
    covered, rounds = simulate_early_stopping(noise, chosen.trials)
    print(f"With {noise:.0%} of noise in a block: {covered:.1%} covered, after {rounds:.0f} rounds on average")
