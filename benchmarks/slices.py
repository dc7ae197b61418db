"""How often is the judge wrong with 1 to 30 slices, stopping included, and how soon is a very large log planned?"""

import json
import resource
import sys
from collections import Counter

import numpy as np
from common import MODEL, options, timed
from helpers import logs
from helpers.made_up_answers import simulate

chosen = options(__doc__, trials=200, rows=1_000_000)

rows = logs.requests(1000, russian=0.1, long=0.01, tools=0.1)
copies = (
    row | {"messages": [{"role": "user", "content": f"{lap}/{row['messages'][0]['content']}"}]}
    for lap in range(chosen.rows // len(rows))
    for row in rows
)
log = chosen.folder / "log.jsonl"
file = chosen.folder / "study.yaml"
file.write_text(json.dumps({"model": MODEL, "log": logs.write(log, copies), "output_dir": str(chosen.folder)}))
seconds = timed([sys.executable, "-m", "quantstudy", "plan", file], chosen.folder / "plan.log")
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
print(f"{chosen.rows:,} requests in {log.stat().st_size / 1e6:.0f} MB: planned in {seconds:.0f} s and {peak:.0f} MB")

CASES = {  # the true KL of a slice of a tenth and of the others, and the share of each behaviour's margin
    "just outside on all slices": (0.102, 0.102, 0),
    "just outside on a tenth": (0.102, 0.005, 0),
    "half of each limit": (0.05, 0.05, 0.5),
}
for name, (first_kl, other_kl, margins) in CASES.items():
    for slices in (1, 3, 10, 30):
        generator = np.random.default_rng(slices)
        trials = [simulate(slices, first_kl, other_kl, generator, margins) for _ in range(chosen.trials)]
        outcomes, counts = zip(*trials, strict=True)
        print(f"{name}, {slices} slices: {dict(Counter(outcomes))}, on a median of {np.median(counts):.0f} requests")
