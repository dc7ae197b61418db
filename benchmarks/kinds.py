"""Does each kind of model go through a whole study, and does its server have the KV cache that the plan said?"""

from common import options, study
from helpers import studies, tiny_models

KINDS = {
    "hybrid": (tiny_models.write_hybrid, ["w8a8", "int8wo"]),
    "multimodal": (tiny_models.write_multimodal, ["w4a16", "int8wo"]),
    "experts": (tiny_models.write_mixture_of_experts, ["w8a8", "w4a16", "int8wo"]),
    "latent": (tiny_models.write_latent, [{"scheme": "w8a8", "ignore": "experts, kv_b_proj"}, "w4a16"]),
    "mamba": (tiny_models.write_mamba, ["w8a8", "int8wo"]),
}

chosen = options(__doc__, kinds=",".join(KINDS))
for kind in chosen.kinds.split(","):
    write, schemes = KINDS[kind]
    model = write(chosen.folder / f"tiny-{kind}")
    results, seconds = study(chosen.folder, kind, model=model, schemes=schemes, modes="eager", **studies.SMALL)
    print(f"{kind}, in {seconds:.0f} s:", flush=True)
    for variant in results.plan.variants:
        proof = results.proof(variant.key)
        if not proof:
            print(f"  {variant.scheme}: {variant.reason}")
            continue
        recovery = results.pick("builtin_perplexity", "recovery_word_perplexity").query("scheme == @variant.scheme")
        kept = "".join(f"recovery {value:.1f}%; " for value in recovery["value"])
        print(
            f"  {variant.scheme}: {proof.quantized_share:.0%} quantized by {proof.kernel}; {kept}"
            f"KV cache of {variant.kv_cache_tokens:,} tokens planned and "
            f"{proof.kv_cache_tokens:,} served"
        )
