"""A researcher's own function or modifier as a scheme, and the map of its harm, on real vLLM."""

import functools

import pytest
import torch
from helpers import studies, tiny_models
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from quantstudy.api import layer_errors, layer_map, open_run, run_study
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.reproducing import study_that_repeats
from safetensors.torch import load_file, save_file

DAMAGED = "model.layers.1.self_attn.k_proj"
MODULE = """
import torch
from helper import GROUP


def nearest(weight, layer):
    groups = weight.view(len(weight), -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / torch.load("top_code.pt")
    return (groups / scales).round().clamp(-8, 7), scales, None


def as_floats(weight, layer):
    codes, scales, _ = nearest(weight, layer)
    return (codes * scales).view_as(weight)
"""


def methods():
    """They are defined within a function, so that no other process can import them, as with those of a cell."""
    highest = torch.tensor(15)

    def by_importance(weight, layer, group=32):
        importance = layer.hessian.diagonal()
        assert importance.min() > 0
        groups = weight.view(len(weight), -1, group)
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = (high - low) / highest
        zero_points = (-low / scales).round()
        return ((groups / scales).round() + zero_points).clamp(0, highest), scales, zero_points

    def breaks_late(weight, layer):
        return weight / len(layer.name.replace("model.layers.1.mlp.up_proj", "")) ** -1

    class Silencer(Modifier):
        layer: str

        def on_initialize(self, state, **kwargs):
            state.model.get_submodule(self.layer).weight.data.mul_(-1)
            return True

    return by_importance, breaks_late, Silencer


BY_IMPORTANCE, BREAKS_LATE, SILENCER = methods()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("method")
    (folder / "my_method.py").write_text(MODULE)
    (folder / "helper.py").write_text("GROUP = 64  # a private remark")
    torch.save(7.5, folder / "top_code.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


def silenced():
    rounding = QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
    return {"name": "silenced", "recipe": [SILENCER(layer=DAMAGED), rounding]}


@pytest.fixture(scope="module")
def results(tiny_model, folder):
    schemes = [
        "w4a16-64",
        {"name": "packed", "function": "my_method:nearest", "bits": 4.25},
        {"name": "floats", "function": "my_method:as_floats", "bits": 4.25},
        {"name": "zero-points", "function": functools.partial(BY_IMPORTANCE, group=64), "bits": 4.31},
        {"name": "broken", "function": BREAKS_LATE, "bits": 4},
        silenced(),
    ]
    settings = {"modes": ["eager"], "tasks": ["builtin_chat"], "limit": 8, "precision": None, "rounds": 2}
    settings |= {"workloads": [{"name": "short", "input_tokens": 8, "output_tokens": 4}], "fair_baseline": False}
    settings |= {"calibration": {"samples": 4, "length": 64}, "accuracy_budget": {"kl": 100}}
    return run_study(model=tiny_model, name="mine", schemes=schemes, **settings)


def test_rounding_to_the_nearest_gives_the_kl_of_w4a16_as_floats_and_packed(results):
    kl = results.pick("builtin_chat", "kl").set_index("scheme")
    stock = kl.loc["w4a16-64"]
    assert stock.low > 0
    assert stock.low < kl.value["packed"] < stock.high
    assert stock.low < kl.value["floats"] < stock.high
    assert 0 < kl.value["zero-points"] < stock.high
    assert kl.value["silenced"] > stock.value


def test_codes_are_packed_proved_and_timed_and_floats_have_no_speed_or_size(results):
    variants = results.variants.set_index("scheme")
    timed = set(results.samples["scheme"])
    assert timed == {"baseline", "w4a16-64", "packed", "zero-points", "silenced"}
    assert variants.weight_bytes["packed"] == variants.weight_bytes["w4a16-64"]
    assert variants.quantized_layers["zero-points"] == variants.linear_layers["zero-points"]
    assert variants.status["floats"] == "measured"
    assert variants.loc["floats", ["weight_bytes", "peak_bytes", "bits_per_weight", "kernel"]].isna().all()
    assert str(results.table().set_index("scheme")["weights"]["floats"]) == "4.25 bits, as stated"
    assert "floats" not in {key.scheme for pick in results.decision.picks for key in pick.contest.merits}
    assert results.is_finished
    assert [scheme.name for scheme in results.plan.schemes if scheme.calibration] == ["zero-points", "silenced"]
    refusal = studies.quantstudy("export", results.run.folder, "floats", "out")
    assert refusal.returncode == 2
    assert "only judged" in refusal.stderr


def test_an_error_in_one_layer_fails_that_scheme_with_its_own_traceback(results):
    reason = results.variants.set_index("scheme").reason["broken"]
    assert "ZeroDivisionError" in reason
    assert "model.layers.1.mlp.up_proj" in reason.partition("File")[0]
    assert "in breaks_late\n    return weight / len(" in reason
    assert "site-packages" not in reason


def test_a_mistake_is_refused_by_the_plan_with_its_traceback(checked, tiny_model, folder):
    def misspelt(weight, layer):
        return weight.rouns()

    def transposed(weight, layer):
        return weight.T

    with pytest.raises(BadInputError, match=r"(?s)in misspelt\n    return weight.rouns\(\).*AttributeError"):
        checked(tiny_model, schemes=[{"function": misspelt, "bits": 4}])
    with pytest.raises(BadInputError, match="returned the shape"):
        checked(tiny_model, schemes=[{"function": transposed, "bits": 4}])
    with pytest.raises(BadInputError, match="no module `absent`"):
        checked(tiny_model, schemes=[{"function": "absent:rounding", "bits": 4}])


@pytest.mark.parametrize(("levels", "group", "reason"), [(3, 64, "codes of 3 bits"), (7, 16, "groups of 16")])
def test_codes_that_vllm_cannot_serve_are_judged_in_one_mode_and_the_plan_says_why(
    checked, tiny_model, levels, group, reason
):
    def coded(weight, layer):
        groups = weight.view(len(weight), -1, group)
        scales = groups.abs().amax(-1, keepdim=True) / levels
        return (groups / scales).round(), scales, None

    plan = checked(tiny_model, schemes=[{"function": coded, "bits": 4}], modes=["eager", "compiled"])
    (variant,) = [variant for variant in plan.variants if variant.scheme == "coded-4bit"]
    assert (variant.mode, variant.status) == ("compiled", "ready")
    assert reason in variant.notes[0]
    assert not any(variant.key in keys for each in plan.groups for keys in each.timed.values())


def test_a_change_to_a_module_that_the_function_imports_measures_again(checked, tiny_model, folder, results):
    def keys():
        plan = checked(tiny_model, schemes=[{"name": "mine", "function": "my_method:nearest", "bits": 4.25}])
        return plan.cache_keys.predictions["mine"], plan.scheme("mine").folder

    before = keys()
    assert keys() == before
    (folder / "helper.py").write_text("GROUP = 32  # a private remark")
    assert set(keys()).isdisjoint(before)


def test_a_change_to_a_file_that_the_function_reads_measures_again(checked, tiny_model, folder):
    def scaled(weight, layer):
        return weight * torch.load("factor.pt")

    def keys(factor):
        torch.save(factor, folder / "factor.pt")
        plan = checked(tiny_model, schemes=[{"name": "mine", "function": scaled, "bits": 4}])
        return plan.cache_keys.predictions["mine"], plan.scheme("mine").folder

    before = keys(1)
    assert keys(1) == before
    assert set(keys(2)).isdisjoint(before)


def test_code_is_published_only_on_request_and_run_only_when_told(results, folder):
    assert studies.quantstudy("publish", results.run.folder, "--to", "bare").returncode == 0
    assert studies.files_holding("private remark", folder / "bare") == []
    assert studies.files_holding("return weight / len(", folder / "bare") == []
    assert studies.quantstudy("publish", results.run.folder, "--to", "whole", "--with-inputs").returncode == 0
    published = open_run(folder / "whole/mine")
    with pytest.raises(BadInputError, match=r"my_method:nearest.*--run-code"):
        study_that_repeats(published)
    again = study_that_repeats(published, runs_code=True)
    assert again.schemes[1].code["helper.py"].startswith("GROUP = 64")


def flip(checkpoint, name, flipped):
    tensors = load_file(checkpoint / "model.safetensors")
    save_file(tensors | {name: flipped(tensors[name])}, checkpoint / "model.safetensors", {"format": "pt"})
    return checkpoint


def copy_of(source, folder):
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def test_a_layer_that_was_damaged_comes_first_in_three_kinds_of_checkpoint(tiny_model, results, tmp_path):
    plain = flip(copy_of(tiny_model, tmp_path / "plain"), f"{DAMAGED}.weight", torch.neg)
    packed = copy_of(results.plan.scheme("w4a16-64").folder, tmp_path / "packed")
    flip(packed, f"{DAMAGED}.weight_scale", torch.neg)
    frames = [layer_errors(tiny_model, scheme, tokens=512) for scheme in (plain, packed, silenced())]
    for errors in frames:
        assert errors["layer"].iloc[0] == DAMAGED
        assert len(errors) == 7 * tiny_models.LAYERS + 2
    assert frames[0]["share"].iloc[0] == 1
    assert (frames[1].dropna()["kl"] > 0).all()
    assert "the worst is block 1, self_attn.k_proj" in layer_map(frames[1]).title


def test_another_model_has_no_layer_errors(tiny_model, tmp_path):
    other = copy_of(tiny_model, tmp_path / "other")
    tensors = {name: value.flip(-1) for name, value in load_file(other / "model.safetensors").items()}
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    with pytest.raises(ExplainedError, match="another model"):
        layer_errors(tiny_model, other, tokens=64)


@pytest.mark.parametrize("scheme", ["int4wo", "awq", {"scheme": "w8a8", "rotate": True, "embeddings": "int8"}], ids=str)
def test_moved_scales_a_rotation_and_packed_tables_are_not_taken_for_harm(tiny_model, scheme):
    settings = {"tokens": 256, "calibration": {"samples": 4, "length": 64}, "dtype": "bfloat16"}
    errors = layer_errors(tiny_model, scheme, **settings)
    assert 0 < errors["kl"].sum() < 2 * layer_errors(tiny_model, "w4a16", **settings)["kl"].sum()
