"""At the size of `gptq`, how much of its KL does `max_size` leave, and how long does it take to make and to decode?

Each seed is a study of its own. `--rivals` adds llm-compressor's stock recipes and AutoRound to the first.
"""

from common import MODEL, describe_kl, options, recipe_entry, study, wikitext_openings
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.report.wording import with_interval
from quantstudy.schemes import recipes

chosen = options(__doc__, model=MODEL, data_dir=None, seeds="0,1,2", rivals="", timed="", requests=64, articles=24)
gptq = make_plan(check_study({"model": chosen.model, "schemes": "gptq", "tasks": []})).variant(("gptq", "eager"))
size = f"{gptq.weight_bytes // 10**6}MB"


def stock(symmetric):
    """llm-compressor's W4A16 presets, in groups that divide the model's layers."""
    group = recipes.int4(gptq.group_size, symmetric, by_importance=False).config_group(["Linear"])
    return {"ignore": ["lm_head"], "config_groups": {"group_0": group}}


RIVALS = {
    "gptq": recipe_entry(chosen.folder, "stock-gptq", recipes.recipe(GPTQModifier=stock(symmetric=True))),
    "awq": recipe_entry(
        chosen.folder, "stock-awq", recipes.recipe(AWQModifier={}, QuantizationModifier=stock(symmetric=False))
    ),
    "autoround": "autoround",
}
settings = wikitext_openings(chosen.folder, chosen.data_dir, chosen.articles)
settings["tasks"].append({"name": "builtin_chat", "limit": chosen.requests})
settings |= {"model": chosen.model, "max_size": size}

for seed in filter(None, chosen.seeds.split(",")):
    results, _ = study(chosen.folder, f"seed-{seed}", schemes=["gptq"], seed=seed, **settings)
    for task in ("builtin_chat", "wikitext_openings"):
        kl = [describe_kl(results, *pair, task=task) for pair in (["gptq"], ["auto"], ["auto", "gptq"])]
        print(f"seed {seed}, {task}: gptq {kl[0]}, auto {kl[1]}, ratio {kl[2]}")
    search = results.plan.scheme("auto").weights.search
    seconds = {name: record.seconds for name, record in results.quantized.items()}
    made = (search.seconds + seconds["auto"]) / seconds["gptq"]
    print(f"  {results.sizes['auto']:,.0f} bytes against {results.sizes['gptq']:,.0f}; {search.describe()}")
    print(f"  made in {search.seconds:.0f} + {seconds['auto']:.0f} s, {made:.2f} times as long as gptq", flush=True)

if chosen.rivals:
    rivals = [RIVALS[name] for name in chosen.rivals.split(",")]
    results, _ = study(chosen.folder, "seed-0", schemes=["gptq", *rivals], seed=0, **settings)
    for name in results.schemes[2:-1]:
        for task in ("builtin_chat", "wikitext_openings"):
            kl, ratio = describe_kl(results, name, task=task), describe_kl(results, "auto", name, task)
            print(f"{name}, {results.sizes[name] / 1e6:.1f} MB, {task}: KL {kl}; auto has {ratio} of it", flush=True)

if chosen.timed:
    workload = {"name": "decoding", "input_tokens": 16, "output_tokens": 128, "concurrency": 1}
    schemes = ["gptq", {"name": "auto", "scheme": "auto", "size": size}]
    timing = {"schemes": schemes, "reference": "gptq", "workloads": [workload], "tasks": [], "timing_seconds": 10}
    results, _ = study(chosen.folder, "decoding", model=chosen.model, modes=chosen.timed, **timing)
    scale = results.scale(results.workloads[0]).request
    for mode in chosen.timed.split(","):
        keys = [key for name in ("auto", "gptq") for key in results.measured if key == (name, mode)]
        print(f"{mode}: auto decodes {with_interval(scale.speedup(*keys).interval, 'x')} as fast as gptq")
