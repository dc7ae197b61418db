"""The model runner that GPUs use (V2) serves, proves and scores a tiny model as the CPU's runner (V1) does.

Its Triton kernels run in Triton's interpreter. The CPU's lock has no Triton, so the GPU's is installed into a folder.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from helpers import studies, tiny_models
from quantstudy.accuracy.passages import Passage, score_passages
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.speed.client import time_requests
from quantstudy.stages.whole_group import served_alone

# vLLM's build for CPUs turns Triton off unless it has a backend by this name. The interpreter needs none.
STARTUP = """
import types
from triton.backends import backends
backends["cpu"] = types.SimpleNamespace(driver=types.SimpleNamespace(is_active=lambda: False), compiler=None)
"""
SETTINGS = {
    "schemes": "int8wo",
    "modes": "eager",
    "fair_baseline": False,
    "workloads": [{"name": "room", "concurrency": 2}],
    "engine_args": {"max_num_batched_tokens": 128, "max_num_seqs": 8},  # so that passages come in chunks
}


def install_triton(site):
    (triton,) = re.findall(r"^triton==\S+", (studies.ROOT / "locks/gpu.txt").read_text(), re.MULTILINE)
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "pip", "install", "-q", "--no-deps", "--target", site, triton], check=True)
    (site / "sitecustomize.py").write_text(STARTUP)


def logprobs_of(model, passages, env):
    plan = make_plan(check_study(SETTINGS | {"model": str(model)}))
    # Only now, as the plan's vLLM has no Triton and would refuse this runner.
    plan.schemes[-1].settings.env |= env
    plan.variants[-1].server.shared.env |= env
    with served_alone(plan, plan.variants[-1].key) as measurement:
        (server,) = measurement.servers.values()
        assert ("Using V2 Model Runner" in server.log.read_text()) == bool(env)
        assert server.proof.unproved == []
        assert time_requests(server.endpoint, [list(range(300, 316))] * 2, 4, 2).output_lengths == [4, 4]
        return np.concatenate([scored.logprobs for scored in score_passages(server.endpoint, passages)])


def test_both_runners_give_the_same_log_probabilities(tmp_path):
    install_triton(tmp_path / "site")
    model = tiny_models.write_dense(tmp_path / "tiny")
    generator = np.random.default_rng(0)
    passages = [Passage(generator.integers(1, 2000, length).tolist(), start=1) for length in (20, 150, 40, 300)]
    second = {"PYTHONPATH": str(tmp_path / "site"), "TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    np.testing.assert_array_equal(logprobs_of(model, passages, second), logprobs_of(model, passages, {}))
