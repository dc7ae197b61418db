"""At equal bits, does `auto` diverge less than raising the first and last blocks, and than AutoRound's AutoScheme?

All three choose from the same formats, and are then quantized by the same recipe, so only the choice differs.
"""

import json

from common import MODEL, describe_kl, options, recipe_entry, study, wikitext_openings
from quantstudy.config.loader import check_study
from quantstudy.data.calibration import calibration_samples
from quantstudy.models.checkpoint import download
from quantstudy.planning.planner import make_plan
from quantstudy.schemes.search import SENSITIVITY_TOKENS, mixed_recipe


def ends_raised(search, bits):
    """8 bits for the units of the first and last blocks, from the outside in, as far as the size allows."""
    last = search.units[-1].block
    wide = next(stored_as.name for stored_as in search.formats if stored_as.like in ("w8a16", "w8a8"))
    choice = search.smallest
    for place, _ in sorted(enumerate(search.units), key=lambda pair: min(pair[1].block, last - pair[1].block)):
        raised = [*choice[:place], wide, *choice[place + 1 :]]
        if search.point(raised).bits <= bits:
            choice = raised
    return choice


def as_autoround_option(stored_as):
    from auto_round.schemes import QuantizationScheme

    weights = stored_as.weights or {"num_bits": 16, "symmetric": True}
    fields = {"bits": weights["num_bits"], "sym": weights["symmetric"], "group_size": weights.get("group_size", -1)}
    if activations := stored_as.input_activations:
        fields |= {"act_bits": 8, "act_sym": activations["symmetric"], "act_group_size": -1}
        fields |= {"act_dynamic": True, "act_data_type": "int"}
    return QuantizationScheme(**{"data_type": "int" if stored_as.weights else "fp", "act_bits": 16} | fields)


def by_autoscheme(weights, sizes, folder):
    """AutoScheme's choice for each size, from the same calibration tokens."""
    from auto_round.auto_scheme.gen_auto_scheme import AutoScheme, GenScheme
    from transformers import AutoModelForCausalLM, AutoTokenizer

    search = weights.search
    download(weights.source)
    tokenizer = AutoTokenizer.from_pretrained(weights.source.folder)
    length = weights.calibration.length
    samples = calibration_samples(weights.calibration, tokenizer, weights.seed)[: SENSITIVITY_TOKENS // length]
    texts = [2 * tokenizer.decode(sample) for sample in samples]  # it drops any that come out a token short
    (folder / "samples.json").write_text(json.dumps(texts))
    names = [[f"{unit.parent.replace('*', str(unit.block))}.{layer}" for layer in unit.layers] for unit in search.units]
    menu = {stored_as.name: as_autoround_option(stored_as) for stored_as in search.formats}
    aim = AutoScheme(
        avg_bits=list(sizes),
        options=list(menu.values()),
        shared_layers=[layers for layers in names if len(layers) > 1],
        nsamples=len(samples),
        seqlen=length,
        batch_size=4,
        low_gpu_mem_usage=False,
        low_cpu_mem_usage=False,
    )
    model = AutoModelForCausalLM.from_pretrained(weights.source.folder, dtype=weights.working_dtype)
    layers = [name for unit in names for name in unit]
    generator = GenScheme(aim, model, layers, {}, str(folder / "samples.json"), "cpu", tokenizer, False)

    def format_of(config):
        wanted = config["bits"], config["group_size"]
        return next(
            name
            for name, option in menu.items()
            if (option.bits, option.group_size) == wanted or wanted[0] == option.bits == 16
        )

    return {
        bits: [format_of(configs[unit[0]]) for unit in names] for bits, configs in generator.get_layer_config().items()
    }


chosen = options(__doc__, model=MODEL, data_dir=None, samples=8, articles=24, bits="5,6", rivals="ends,autoscheme")
sizes = list(map(float, chosen.bits.split(",")))
common = {"model": chosen.model, "calibration": {"samples": chosen.samples}}
weights = make_plan(check_study(common | {"schemes": [{"scheme": "auto", "bits": 6}]})).schemes[1].weights
search = weights.search
choices = {}
if "ends" in chosen.rivals:
    choices["ends"] = {bits: ends_raised(search, bits) for bits in sizes}
if "autoscheme" in chosen.rivals:
    kept = chosen.folder / "autoscheme-choices.json"
    if not kept.exists():
        kept.write_text(json.dumps(list(by_autoscheme(weights, sizes, chosen.folder).items())))
    choices["autoscheme"] = dict(json.loads(kept.read_text()))
schemes = ["w4a16", *({"scheme": "auto", "bits": bits} for bits in sizes)]
for rival, by_size in choices.items():
    for bits, choice in by_size.items():
        recipe = mixed_recipe(search.model_copy(update={"choice": choice}), [])
        schemes.append(recipe_entry(chosen.folder, f"{rival}-{bits:g}bit", recipe))
scoring = wikitext_openings(chosen.folder, chosen.data_dir, chosen.articles)
results, _ = study(chosen.folder, "mixed", **common, schemes=schemes, **scoring)
print(f"w4a16: KL {describe_kl(results, 'w4a16')}")
for bits in sizes:
    name = f"auto-{bits:g}bit"
    scheme = results.plan.scheme(name)
    print(f"{name}: {scheme.summary}; scored in {scheme.weights.search.seconds:.0f} s")
    print(f"  KL {describe_kl(results, name)}, {describe_kl(results, name, 'w4a16')} of w4a16's")
    for rival, by_size in choices.items():
        other = f"{rival}-{bits:g}bit"
        size = search.point(by_size[bits]).bits
        print(f"  {describe_kl(results, name, other)} of {rival}'s {describe_kl(results, other)}, at {size:.2f} bits")
