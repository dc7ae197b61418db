"""Does `race: true` reach the same verdict, and in how much of the time? Each side starts with empty caches."""

import json

from common import MODEL, options, study, use_cold_caches

chosen = options(__doc__, model=MODEL, schemes="int8wo,int4wo,int4wo-32,w4a16,w4a16-32,bnb-nf4")
lengths = {"input_tokens": 32, "output_tokens": 8}
settings = {
    "model": chosen.model,
    "schemes": chosen.schemes,
    "fair_baseline": False,
    "workloads": [lengths | {"name": f"c{users}", "concurrency": users, "requests": users} for users in (1, 4)],
    "rounds": 4,
    "timing_seconds": 10,
    "accuracy_seconds": 30,
    "engine_args": {"max_num_batched_tokens": 512},
}
seconds = {}
verdicts = {}
for name, race in [("race", True), ("all", False)]:
    use_cold_caches(chosen.folder / f"{name}-caches")
    results, seconds[name] = study(chosen.folder, name, race=race, **settings)
    verdict = json.loads((results.run.folder / "verdict.json").read_text())
    verdicts[name] = [(pick["goal"], pick["scheme"], pick["mode"]) for pick in verdict["picks"]], verdict["accuracy"]
    print(f"{name}: {seconds[name]:.0f} s; {verdicts[name]}", flush=True)
same = "the same" if verdicts["race"] == verdicts["all"] else "ANOTHER"
print(f"The race reached {same} verdict in {seconds['race'] / seconds['all']:.2f} of the time")
