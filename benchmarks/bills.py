"""On simulated servers of known capacity: how often does the billed rate keep the SLO, and how near is it?"""

import numpy as np
from common import options
from helpers.simulated_servers import CPU, GPU, searched, true_rate

chosen = options(__doc__, trials=200)
for machine, kinds in {"GPU": GPU, "CPU": CPU}.items():
    for name, kind in kinds.items():
        for is_bursty in (False, True):
            truth = true_rate(kind, is_bursty, 60_000 if machine == "GPU" else 20_000)
            _, held, seconds = zip(*(searched(kind, is_bursty, seed) for seed in range(chosen.trials)), strict=True)
            shares = np.array([probe.rate / truth for probe in held if probe])
            print(
                f"{machine}, {name}, {'bursty' if is_bursty else 'even'}: true {truth:.3g}/s; confirmed in "
                f"{len(shares) / chosen.trials:.0%}, of which {np.mean(shares <= 1):.1%} keep the SLO; median "
                f"{np.median(shares):.0%} of the true rate, in {np.median(seconds):.0f} s",
                flush=True,
            )
