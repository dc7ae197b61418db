"""`max_size`: reading it, planning its search, and the goal `fit`."""

import itertools
import json

import pytest
from helpers import configs
from helpers.made_up_runs import timed_run
from hypothesis import given
from hypothesis import strategies as st
from quantstudy.analysis.frames import Results
from quantstudy.analysis.missing import Missing
from quantstudy.api import open_run
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.report.advice import Advice
from quantstudy.report.sections import first_screen
from quantstudy.report.summary import verdict_json
from quantstudy.schemes.search import TIED, least_divergent
from quantstudy.units import format_limit

TIED_LLAMA = configs.LLAMA_8B | {"tie_word_embeddings": True}


def planned(folder, config=configs.LLAMA_8B, gpu="H100", **parameters):
    model = configs.write_config(folder / "model", config)
    return configs.plan_for(model, gpu, **{"schemes": [], "modes": "eager", "max_size": "5GB"} | parameters)


@pytest.mark.parametrize(
    ("written", "size"),
    [("5GB", 5 * 10**9), (" 4.5 gb", 45 * 10**8), ("2GiB", 2**31), ("114M", 114 * 10**6), (114_000_000, 114 * 10**6)],
)
def test_a_size_is_read_as_people_write_it(written, size):
    assert check_study({"model": "any", "max_size": written}).max_size == size


@pytest.mark.parametrize("written", [5, "4.5", "4,5GB", "1,500MB", "-5GB", "5 bits", "8B", "half"])
def test_a_size_that_could_be_misread_is_refused(written):
    with pytest.raises(BadInputError, match="a number and its unit"):
        check_study({"model": "any", "max_size": written})


@given(st.integers(10**5, 10**12 - 1))
def test_a_limit_that_is_printed_reads_back_as_no_less(size):
    assert size <= check_study({"model": "any", "max_size": format_limit(size)}).max_size <= 1.001 * size


@pytest.mark.parametrize(
    ("schemes", "sizes"),
    [
        (["gptq"], {"auto": 5 * 10**9}),
        ([{"scheme": "auto", "ignore": "layers.0"}], {"auto": 5 * 10**9}),
        ([{"scheme": "auto", "size": "6GB"}], {"auto-6GB": 6 * 10**9, "auto": 5 * 10**9}),
        ([{"name": "auto", "bits": 5}], {"auto": None, "auto-5GB": 5 * 10**9}),
    ],
)
def test_a_study_has_one_search_of_its_size(tmp_path, schemes, sizes):
    plan = planned(tmp_path, schemes=schemes)
    assert {scheme.name: scheme.weights.search.size for scheme in plan.awaiting_search} == sizes


def test_a_size_out_of_reach_is_refused_with_one_that_is_not(tmp_path):
    with pytest.raises(BadInputError, match=r"The least is 4\.\d+GB") as raised:
        planned(tmp_path, max_size="4GB")
    least = str(raised.value).split("The least is ")[1].split(". ")[0]
    assert planned(tmp_path, max_size=least).variants[-1].status == "ready"


def test_a_quantized_reference_cannot_win_by_being_itself(tmp_path):
    with pytest.raises(BadInputError, match="nothing can be closer"):
        planned(tmp_path, schemes="gptq", reference="gptq", max_size="6GB")
    assert planned(tmp_path, schemes="fp8", reference="fp8", max_size="6GB").reference == "fp8"


def test_a_model_that_fits_as_it_is_needs_no_search(tmp_path):
    assert "as it is" in planned(tmp_path, max_size="17GB").variants[-1].reason


@pytest.mark.parametrize(
    ("config", "entry", "tables", "is_rotated"),
    [
        (configs.LLAMA_8B, {"size": "5GB"}, ["embeddings", "head"], True),
        (TIED_LLAMA, {"size": "5GB"}, ["embeddings", "head"], True),
        (TIED_LLAMA, {"size": "5GB", "rotate": False}, ["embeddings", "head"], False),
        (configs.LLAMA_8B, {"size": "7GB", "ignore": "lm_head"}, ["embeddings"], True),
        (TIED_LLAMA, {"size": "7GB", "ignore": "embed_tokens"}, [], False),
        (configs.LLAMA_8B, {"bits": 5}, [], True),
        (TIED_LLAMA, {"bits": 5}, [], False),  # rotating would store its table twice
        (configs.LLAMA_8B, {"size": "7GB", "engine_args": {"enable_lora": True}}, [], False),
    ],
)
def test_the_search_rotates_and_takes_the_tables_where_that_is_safe_and_pays(
    tmp_path, config, entry, tables, is_rotated
):
    weights = planned(tmp_path, config, max_size=None, schemes=[{"scheme": "auto"} | entry]).schemes[1].weights
    assert [unit.table for unit in weights.search.units if unit.table] == tables
    assert weights.is_rotated == is_rotated


def test_a_head_stays_tied_only_to_unquantized_embeddings_and_only_where_that_pays(tmp_path):
    plan = planned(tmp_path, TIED_LLAMA, schemes=[{"scheme": "auto", "rotate": False}])
    search = plan.schemes[1].weights.search
    search.units = [*search.units[:4], *search.units[-2:]]
    for harm_of_tables, size in itertools.product([1e-4, 1e4], [0.8e9, 1.3e9]):
        for unit in search.units:
            harm = harm_of_tables if unit.table else 1
            unit.kl = {name: harm / 4**bits for name, bits in unit.bits.items() if 0 < bits < 16}
        choice = least_divergent(search, search.within(size).bits)
        assert search.bytes_at(search.point(choice).bits) <= size
        assert (choice[-2:] == ["unquantized", TIED]) == (TIED in choice) == (harm_of_tables > 1 and size > 1.2e9)


@pytest.mark.parametrize(
    ("gpu", "samples"), [("H100", 256), (None, 32)], ids=["sized for the model on a GPU", "few on a CPU"]
)
def test_an_8b_model_is_calibrated_without_a_download(tmp_path, gpu, samples):
    calibration = planned(tmp_path, gpu=gpu).schemes[1].calibration
    assert (calibration.source, calibration.samples) == ("builtin", samples)


def test_tables_that_vllm_cannot_load_quantized_are_skipped(tmp_path):
    plan = planned(tmp_path, configs.MIXTRAL, max_size=None, schemes=[{"scheme": "gptq", "embeddings": "int4"}])
    assert "embeddings of a mixtral model cannot be quantized" in plan.variants[-1].reason


def run_with(folder, max_size, **parameters):
    """`int8wo` is the closest and the largest, `gptq` is outside the budget, and `w4a16` is faster and further off."""
    sizes = {"baseline": 269e6, "int8wo": 164e6, "gptq": 114e6, "w4a16": 113e6, "auto": 300e6}

    def with_size(record):
        if getattr(record, "proof", None):
            record.proof.weight_bytes = int(sizes[record.scheme])

    def seconds(scheme, mode, round):
        return (1 if scheme == "w4a16" else 2) / (1 + (mode == "compiled")) + round / 1000

    losses = {"int8wo": 0.003, "gptq": 0.15, "w4a16": 0.35}
    settings = {"schemes": list(losses), "max_size": max_size, "losses": losses, "edit": with_size} | parameters
    return Results(timed_run(folder, seconds, failed=["auto"], **settings))


@pytest.mark.parametrize(
    ("max_size", "scheme", "grade", "against"),
    [
        ("120MB", "gptq", "outside", "w4a16"),
        ("113.5MB", "w4a16", "outside", None),
        ("200MB", "int8wo", "shown", "gptq"),
        ("300MB", "baseline", "shown", "int8wo"),
        ("100MB", None, None, None),
    ],
)
def test_fit_picks_the_closest_within_the_size_whatever_its_grade_and_leads(tmp_path, max_size, scheme, grade, against):
    results = run_with(tmp_path, max_size)
    pick = json.loads(verdict_json(results))["picks"][0]
    assert (pick["goal"], pick["scheme"], pick["accuracy"]) == ("fit", scheme, grade)
    assert (pick.get("against") or {}).get("scheme") == against
    assert pick["mode"] == (scheme and "compiled")
    assert Advice(results).lead.pick.contest.goal == "fit"
    assert "Best that fits" in first_screen(results).data


def test_fit_compares_schemes_on_the_items_that_both_have_read(tmp_path):
    results = run_with(tmp_path, "120MB")
    divergence = results.scores["w4a16"].tasks[0].divergence
    divergence.items, divergence.kl = divergence.items[:20], divergence.kl[:20]
    results.scores["gptq"].tasks[0].divergence.kl[20:] = [1e3] * 180  # which the other has not met
    assert results.decision.picks[0].best.scheme == "gptq"
    assert len(results.decision.picks[0].contest.kl.tokens) == 20


def test_a_race_drops_no_scheme_that_fits(tmp_path):
    assert Missing(run_with(tmp_path, "113.5MB", race=True).evidence).losers == {"gptq"}


def test_where_the_reference_cannot_run_the_searchs_choice_is_named_and_not_called_the_closest(tmp_path):
    def seconds(scheme, mode, round):
        return 1 + round / 1000

    results = Results(timed_run(tmp_path, seconds, failed=["baseline"], schemes=["w4a16"], max_size="114MB"))
    lead = Advice(results).lead
    assert lead.headline == "auto (compiled) leads, with no reference to compare with"
    assert "No KL was measured" in lead.facts["Closeness"]


def test_the_copies_that_several_devices_hold_do_not_make_a_scheme_too_large(tmp_path):
    def with_copies(record):
        if getattr(record, "proof", None):
            record.proof.weight_bytes = 300 * 10**6

    settings = {"schemes": ["w8a8"], "max_size": "170MB", "losses": {"w8a8": 0.01}, "tensor_parallel": 3}
    run = timed_run(tmp_path, lambda *_: 1, "H100x3", failed=["auto"], edit=with_copies, **settings)
    assert Results(run).decision.picks[0].best.scheme == "w8a8"


def test_a_head_takes_no_format_whose_zero_points_a_device_would_misread(tmp_path):
    plan = planned(tmp_path, configs.QWEN_32B, "H100x8", max_size="20GB", tensor_parallel=8)
    formats = plan.scheme("auto").weights.search.units[-1].bits
    assert ("int6-128" in formats, "int5-128" in formats) == (True, False)


def test_the_verdict_and_the_table_give_one_interval_for_the_same_requests():
    results = open_run("best-fit")
    columns = ["value", "low", "high"]
    own, common = (
        results.pick("log", metric).set_index("scheme").loc["auto", columns] for metric in ("kl", "common_kl")
    )
    assert list(common) == pytest.approx(list(own))


def test_checkpoints_of_one_size_have_the_same_bits_a_weight_whether_or_not_their_head_is_tied():
    bits = open_run("best-fit").variants.set_index("scheme")["bits_per_weight"]
    assert bits["auto"] == pytest.approx(bits["gptq"], rel=0.01)
