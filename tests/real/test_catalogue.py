"""Every other scheme that a CPU can run, each option, and checkpoints that others made."""

import json

import pytest
from helpers import in_process, studies, tiny_models
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import read_study
from quantstudy.data.builtin import calibration_paragraphs
from quantstudy.runs.folder import Run
from quantstudy.schemes.catalogue import CATALOGUE
from quantstudy.steps import require_success, write_data_files

RECIPE = """
attention_stage:
  attention_modifiers:
    QuantizationModifier: {targets: [Linear], scheme: W8A8, ignore: [lm_head, "re:.*mlp.*"]}
"""
# Each scheme's quantized layers, of 8, and part of its kernel's name.
EXPECTED = {
    "int8dq": (8, "Int8Tensor"),
    "float8wo": (8, "Float8Tensor"),
    "gptq-32": (8, "WNA16"),
    "autoround": (8, "WNA16"),
    "smoothquant": (6, "Int8ScaledMM"),
    "fp8": (8, "FP8"),
    "bnb-int8": (8, "bitsandbytes int8"),
    "int8wo-on-the-fly": (4, "Int8Tensor"),
    "int8wo-saved": (4, "Int8Tensor"),
    "nf4-saved": (6, "bitsandbytes nf4"),
    "own-config": (8, "Int4OpaqueTensor"),
    "own-recipe": (4, "Int8ScaledMM"),
    "autoawq": (8, "WNA16"),
    "autogptq": (8, "WNA16"),
}


@pytest.fixture(scope="module")
def run(tiny_model, launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in calibration_paragraphs()))
    schemes = [
        *["int8dq", "float8wo", "float8dq", "autoround", "fp8", "bnb-int8", "kv-fp8"],
        {"name": "fp8-block", "scheme": "fp8-block", "ignore": ["self_attn"]},  # its keys are narrower than a block
        {"scheme": "gptq-32", "calibration": {"source": folder / "text.jsonl"}},
        {"name": "smoothquant", "scheme": "smoothquant", "ignore": ["down_proj"], "rotate": True},
        {"name": "int8wo-on-the-fly", "scheme": "int8wo", "load": "on-the-fly", "ignore": ["layers.0"]},
        {"name": "int8wo-saved", "scheme": "int8wo", "load": "checkpoint", "ignore": ["layers.0"]},
        {"name": "nf4-saved", "scheme": "bnb-nf4", "ignore": ["q_proj", "k_proj", "v_proj"]},
        {
            "name": "own-config",
            "torchao_config": {"_type": "PrototypeInt4WeightOnlyConfig", "_data": {"group_size": 32}},
        },
        {"name": "own-recipe", "recipe": folder / "recipe.yaml"},
        {"name": "autoawq", "checkpoint": tiny_models.write_int4(tiny_model, folder / "awq", "awq")},
        {"name": "autogptq", "checkpoint": tiny_models.write_int4(tiny_model, folder / "gptq", "gptq")},
    ]
    own = {"schemes": schemes, "modes": "eager", "tasks": "builtin_perplexity", "limit": 12}
    study = studies.write_study(folder, model=tiny_model, **studies.SMALL | own)
    with in_process.servers_from(launcher):
        results = in_process.measure(read_study(study))
    require_success(results)
    write_data_files(results)
    return folder / "run"


def test_the_real_studies_cover_the_catalogue():
    main = {"int8wo", "int4wo", "awq", "bnb-nf4"}
    searched = {"auto", "w4a16", "w8a8"}  # test_mixed_precision.py serves these
    unserved = set(CATALOGUE) - main - searched - {name.removesuffix("-32") for name in EXPECTED}
    assert unserved == {"imatrix", "float8dq", "w8a16", "fp8-block", "nvfp4", "mxfp4"}  # the first is awq's rounding


@pytest.mark.parametrize("scheme", EXPECTED)
def test_a_scheme_runs_as_labelled_and_keeps_the_model_intact(run, scheme):
    row, (layers, kernel) = studies.read_variants(run)[scheme, "eager"], EXPECTED[scheme]
    assert (row["status"], int(row["quantized_layers"])) == ("measured", layers)
    assert kernel in row["kernel"]
    assert "int8 activations" not in row["kernel"]
    results = studies.read_results(run)
    baseline, ours = (results[name, "eager", "builtin_perplexity", "bits_per_byte"][0] for name in ("baseline", scheme))
    assert ours != baseline
    assert ours == pytest.approx(baseline, rel=0.01)


def test_both_loads_hold_the_same_weights(run):
    variants, results = studies.read_variants(run), studies.read_results(run)
    assert variants["int8wo-saved", "eager"]["weight_bytes"] == variants["int8wo-on-the-fly", "eager"]["weight_bytes"]
    saved, made = (
        results[f"int8wo-{load}", "eager", "builtin_perplexity", "bits_per_byte"][0] for load in ("saved", "on-the-fly")
    )
    assert saved == pytest.approx(made, rel=1e-4)


def test_a_given_checkpoint_is_served_without_the_quantization_flag(run):
    commands = {variant.scheme: variant.command.words for variant in Run(run).plan.variants if variant.server}
    assert "--quantization" not in commands["autoawq"]
    assert "--quantization" in commands["int8dq"]


def test_a_quantized_kv_cache_is_proven_or_skipped_for_its_reason(run):
    row = studies.read_variants(run)["kv-fp8", "eager"]
    if "avx512f" not in Run(run).plan.machine.cpu_flags:
        assert "AVX-512" in row["reason"]
        return
    (proof,) = [each.proof for each in Results(run).evidence.outcomes if each.scheme == "kv-fp8"]
    assert (row["status"], row["quantized_layers"], proof.kv_cache_dtype) == ("measured", "0", "fp8")


def test_block_fp8_is_served_with_amx_and_skipped_without(run):
    row = studies.read_variants(run)["fp8-block", "eager"]
    if Run(run).plan.machine.has_amx:
        assert (row["status"], row["quantized_layers"]) == ("measured", "4")
        assert 0 < studies.read_results(run)["fp8-block", "eager", "builtin_perplexity", "kl"][0] < 0.01
    else:
        assert "needs AMX" in row["reason"]


def test_a_scheme_without_a_cpu_kernel_is_skipped(run):
    row = studies.read_variants(run)["float8dq", "eager"]
    assert row["status"] == "skipped"
    assert "no CPU kernel" in row["reason"]
