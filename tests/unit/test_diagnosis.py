import re

import pytest
from helpers.studies import ROOT
from quantstudy.diagnosis import CAUSES, diagnose, real_exceptions

ENGINE = "\x1b[0;36m(EngineCore pid=2)\x1b[0m ERROR 01-02 03:04:05 [core.py:9] "
API = "(APIServer pid=1) "


def traceback(prefix, exception):
    return [
        prefix + line
        for line in ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()", exception]
    ]


def chain(link, first, second):
    return "\n".join([*traceback("", first), "", link, "", *traceback("", second)])


def test_the_engines_exception_is_found_behind_warnings_and_echoes(tmp_path):
    survived = traceback("(EngineCore pid=2) WARNING 01-02 03:04:05 [a.py:1] ", "ImportError: optional")
    engine = traceback(ENGINE, "torch.OutOfMemoryError: CUDA out of memory.")
    api = traceback(API, "RuntimeError: Engine core initialization failed. See root cause above.")
    interleaved = [line for pair in zip(api, engine, strict=True) for line in pair]
    (tmp_path / "log").write_text("\n".join(survived + interleaved))
    failure = diagnose("starting", tmp_path / "log", "broken pipe", 1)
    assert (failure.error, failure.meaning) == (
        "torch.OutOfMemoryError: CUDA out of memory.",
        "The GPU ran out of memory.",
    )


def test_a_root_cause_comes_first_but_not_an_exception_that_was_handled():
    caused = chain(
        "The above exception was the direct cause of the following exception:", "OSError: root", "ValueError: wrap"
    )
    handled = chain(
        "During handling of the above exception, another exception occurred:", "KeyError: 'x'", "ValueError: real"
    )
    assert real_exceptions(caused)[0] == "OSError: root"
    assert real_exceptions(handled)[0] == "ValueError: real"


def test_with_no_exception_the_signal_or_the_symptom_is_given(tmp_path):
    assert "lacks" in diagnose("starting", tmp_path / "none", exit_status=-4).meaning
    assert diagnose("timing", tmp_path / "none", "no tokens").error == "no tokens"


def test_the_manual_lists_every_cause():
    manual = re.sub(r"\s+", " ", (ROOT / "docs/troubleshooting.md").read_text())
    assert [cause.meaning for cause in CAUSES if cause.meaning not in manual] == []


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        ("launcher.c:5:10: fatal error: Python.h: No such file or directory", "Python's headers are missing"),
        ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "driver"),
        ("RPC call to sample_tokens timed out.", "A worker hung"),
        (
            "The method mxfp4 is not supported for the current GPU. Minimum capability: 80.",
            "no kernel for this scheme or format",
        ),
        ("fp8_e5m2 kv-cache is not supported with fp8 checkpoints.", "KV cache in fp8_e5m2"),
        (
            "GPTQ group activation ordering (desc_act=True) is no longer supported.",
            "no kernel for this scheme or format",
        ),
        ("max_num_seqs (512) exceeds available Mamba cache blocks (310).", "recurrent state"),
        ("Unrecognized configuration class <class 'A'> for this kind of AutoModel", "the model's architecture"),
    ],
)
def test_the_refusals_of_todays_models_are_named(tmp_path, error, meaning):
    (tmp_path / "log").write_text("\n".join(traceback(ENGINE, f"ValueError: {error}")))
    assert meaning in diagnose("starting", tmp_path / "log").meaning
