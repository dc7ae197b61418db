"""Do the intervals of speedups hold the truth 95% of the time, under drift and bursts and with early stopping?"""

from common import options
from helpers.made_up_runs import simulate_early_stopping

chosen = options(__doc__, trials=2000)
for noise in (0.01, 0.03, 0.05, 0.1):
    covered, rounds = simulate_early_stopping(noise, chosen.trials)
    print(f"With {noise:.0%} of noise in a block: {covered:.1%} covered, after {rounds:.0f} rounds on average")
