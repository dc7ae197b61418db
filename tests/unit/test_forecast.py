import pytest
from helpers.configs import LLAMA_8B, SMOL_135M, cpu, plan_for, write_config
from quantstudy.executors.forecast import Forecast
from quantstudy.planning.describing.duration import guess_seconds
from quantstudy.schemes.llm_compressor import share_calibrated

QUANTIZING, TIMING, LATER_TIMING = (1, "quantizing"), (1, "timing"), (2, "timing")


def test_a_step_that_tells_its_share_is_believed_over_the_guess():
    forecast = Forecast({QUANTIZING: 60, TIMING: 100})
    assert forecast.seconds_left(QUANTIZING, 0, None) == 160
    forecast.seconds_left(QUANTIZING, 1, 0.9)  # from an earlier attempt
    forecast.seconds_left(QUANTIZING, 300, 0.1)  # loading the model says nothing of a layer's cost
    assert forecast.seconds_left(QUANTIZING, 900, 0.2) == pytest.approx(8 * 600 + 100)


def test_a_slow_step_lengthens_later_ones_of_its_kind_alone():
    forecast = Forecast({TIMING: 70, (2, "quantizing"): 50, LATER_TIMING: 100})
    forecast.seconds_left(TIMING, 0, None)
    assert forecast.seconds_left((2, "quantizing"), 370, None) == pytest.approx(50 + 4 * 100)


def test_an_overdue_step_is_not_about_to_end():
    forecast = Forecast({QUANTIZING: 60})
    forecast.seconds_left(QUANTIZING, 0, None)
    assert forecast.seconds_left(QUANTIZING, 3600, None) == 900


def test_the_first_guess_grows_with_the_model_and_without_avx512(tmp_path):
    def guess(config, machine):
        model = write_config(tmp_path / str(config["hidden_size"]), config)
        return sum(guess_seconds(plan_for(model, machine, schemes=["awq"], modes="eager")).values())

    small = guess(SMOL_135M, cpu())
    assert guess(LLAMA_8B, cpu(256)) > 20 * small
    assert guess(SMOL_135M, cpu().model_copy(update={"cpu_flags": ["avx2"]})) > 1.5 * small


def test_calibration_is_followed_in_the_quantizers_log(tmp_path):
    log = tmp_path / "log"
    assert share_calibrated(log) == 0
    log.write_text("(1/40): Calibrating: 100%\r(11/40): Calibrating:  0%\rGrid search: 55%| 11/20 [00:02<00:02]")
    assert share_calibrated(log) == 0.25
