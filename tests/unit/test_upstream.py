"""Where a study has to allow for what vLLM, lm-eval and Jupyter really do."""

import nbformat
import pytest
from helpers import configs, made_up_runs, studies
from helpers.configs import plan_for, write_config
from helpers.simulated_servers import CPU, searched
from hypothesis import given
from hypothesis import strategies as st
from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.frames import Results
from quantstudy.hardware import detect_machine
from quantstudy.notebooks.study_command import start_stage
from quantstudy.vllm_plugin.logprobs import sketched_positions


@pytest.fixture
def llama(tmp_path):
    return write_config(tmp_path / "model", configs.LLAMA_8B)


def test_the_answer_after_a_long_thought_gets_half_of_the_positions():
    assert sum(position >= 2000 for position in sketched_positions(2200, 128, thought=2000)) == 64


@given(st.integers(1, 500), st.integers(0, 128), st.floats(0, 1))
def test_positions_are_distinct_and_within_the_passage(length, count, share):
    count = min(count, length)
    positions = sketched_positions(length, count, int(share * length))
    assert len(positions) == count
    assert positions == sorted(set(positions) & set(range(length)))


@pytest.mark.parametrize(("strict", "judged_by"), [(0.75, "strict-match"), (0.5, "flexible-extract")])
def test_every_scheme_is_judged_by_the_filter_on_which_the_reference_does_best(tmp_path, strict, judged_by):
    run = made_up_runs.timed_run(tmp_path, lambda *_: 1, schemes="awq", modes="eager")
    for name, values in {"baseline": (strict, 0.63), "awq": (0.6, 0.6)}.items():
        record = made_up_runs.scores(name, 0)
        (task,) = record.tasks
        filters = zip(("strict-match", "flexible-extract"), values, strict=True)
        task.metrics = [
            task.metrics[0].model_copy(update={"name": f"exact_match,{way}", "value": value}) for way, value in filters
        ]
        made_up_runs.store_scores(run, record)
    names = {leading_metric(scores.tasks[0]).name for scores in Results(run).scores.values()}
    assert names == {f"exact_match,{judged_by}"}


def test_an_old_nvcc_is_hidden_from_the_server(llama):
    lacks = {"has_old_nvcc": True, "has_cuda_toolkit": False, "can_build_kernels": False}
    plan = plan_for(llama, detect_machine("H100").model_copy(update=lacks), schemes=[], tasks=[])
    assert plan.variants[-1].command.env["CUDA_HOME"] == "/nonexistent"


def test_a_limit_on_the_queue_and_processed_logprobs_are_deployed_and_not_measured(llama):
    flags = {"max_num_queued_reqs": 300, "logprobs_mode": "processed_logprobs"}
    variant = plan_for(llama, "H100", schemes=[], tasks=[], engine_args=flags).variants[-1]
    measured, deployed = variant.command.in_shell(), configs.deployed(variant)
    assert ("queued" in measured, "raw_logprobs" in measured) == (False, True)
    assert ("queued" in deployed, "processed_logprobs" in deployed) == (True, True)
    assert "no limit on its queue" in variant.server.differences


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"engine_args": {"max_num_queued_reqs": 100}}, "refuse some of the 256 requests"),
        ({"env": {"VLLM_USE_RUST_FRONTEND": 1}}, "Rust front end"),
    ],
)
def test_a_front_end_that_cannot_be_measured_is_skipped(llama, settings, reason):
    assert reason in plan_for(llama, "H100", schemes=[], tasks=[], **settings).variants[-1].reason


@pytest.mark.parametrize(("scheme", "flags"), [("int4wo", ["avx2", "avx512f"]), ("w4a16", ["avx2"])])
def test_int4_that_would_crawl_in_float32_is_skipped(tmp_path, scheme, flags):
    machine = configs.cpu().model_copy(update={"cpu_flags": flags})
    plan = plan_for(write_config(tmp_path, configs.SMOL_135M), machine, schemes=scheme, dtype="float32", modes="eager")
    assert "hundred times slower" in plan.variants[-1].reason
    assert plan.variants[-1].remedy == "Set `dtype: bfloat16`."


def test_an_attempt_to_confirm_a_rate_ends_once_it_is_lost():
    searches = [searched(CPU["continuous batching"], True, seed) for seed in range(12)]
    attempts = [probe for search, *_ in searches for probe in search.probes if probe.confirms]
    lost = [probe for probe in attempts if probe.within_slo < 0.9 * probe.requests]
    assert lost
    assert all(probe.requests - probe.within_slo < 100 and probe.seconds < 599 for probe in lost)
    assert all(held.seconds > 400 for _, held, _ in searches if held)


def test_a_notebook_skips_clears_and_imports_as_it_does_in_a_kernel(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'kept'")
    cells = [
        nbformat.v4.new_code_cell("pass", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("print('skipped')", metadata={"tags": ["skip-execution"]}),
        nbformat.v4.new_code_cell(
            "import beside, IPython; print('cleared'); IPython.display.clear_output(); print(beside.WORD)"
        ),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "mine.ipynb")
    run, _ = made_up_runs.empty_run(tmp_path, schemes=[])
    start_stage(run, "report", "mine", {"run": "any"}, file=tmp_path / "mine.ipynb").wait()
    assert studies.read_outputs(run.notebook("mine"))[0].split() == ["kept"]
