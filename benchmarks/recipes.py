"""How far does each recipe, with the default calibration, stray from the model on text that it has not seen?"""

from common import MODEL, describe_kl, figure, options, recipe_entry, study, wikitext_openings
from quantstudy.schemes import recipes
from quantstudy.schemes import recipes as formats

ALL = "imatrix,gptq,awq,autoround,gptq+rotate,w8a8,smoothquant,w8a8+rotate"


def entry_of(name):
    scheme, _, rotated = name.partition("+")
    return {"scheme": scheme, "rotate": True} if rotated else scheme


chosen = options(__doc__, model=MODEL, data_dir=None, group_size=64, schemes=ALL)
rounding = formats.int4(chosen.group_size, symmetric=False, by_importance=False).config_group(["Linear"])
zero_points = recipes.recipe(QuantizationModifier={"ignore": ["lm_head"], "config_groups": {"group_0": rounding}})
schemes = [
    "w4a16",
    recipe_entry(chosen.folder, "zero-points", zero_points) | {"calibration": {"samples": 1, "length": 16}},
    *map(entry_of, chosen.schemes.split(",")),
]
results, _ = study(
    chosen.folder, "recipes", model=chosen.model, schemes=schemes, **wikitext_openings(chosen.folder, chosen.data_dir)
)
for row in results.variants.iloc[1:].itertuples():
    recovery = figure(results, row.scheme, "wikitext_openings", "recovery_word_perplexity").value
    ratios = [f"{describe_kl(results, row.scheme, other)} of {other}'s" for other in ("w4a16", "zero-points")]
    print(
        f"{row.scheme}: KL {describe_kl(results, row.scheme)}, {' and '.join(ratios)}; recovery {recovery:.1f}%; "
        f"{row.weight_bytes / 1e6:.0f} MB; made in {row.quantize_seconds:.0f} s"
    )
