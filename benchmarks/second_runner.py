"""Does the model runner that GPUs use (V2) serve, prove and score a tiny model as the CPU's own (V1) does?

Its Triton kernels run in Triton's interpreter. The CPU's lock has no Triton, so the GPU's is installed into the folder.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import options
from helpers import tiny_models
from quantstudy.accuracy.passages import Passage, score_passages
from quantstudy.api import Server
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.stages.whole_group import served_alone

# vLLM's build for CPUs turns Triton off unless it has a backend by this name. The interpreter needs none.
STARTUP = """
import types
from triton.backends import backends
backends["cpu"] = types.SimpleNamespace(driver=types.SimpleNamespace(is_active=lambda: False), compiler=None)
"""

chosen = options(__doc__, scheme="int8wo")
site = chosen.folder / "site"
(triton,) = re.findall(r"^triton==\S+", (Path(__file__).parents[1] / "locks/gpu.txt").read_text(), re.MULTILINE)
subprocess.run(
    [Path(sys.executable).with_name("uv"), "pip", "install", "-q", "--no-deps", "--target", site, triton], check=True
)
(site / "sitecustomize.py").write_text(STARTUP)
model = chosen.folder / "tiny"
if not model.exists():
    tiny_models.write_dense(model)

runners = {
    "V1": {},
    "V2": {"PYTHONPATH": str(site), "TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"},
}
generator = np.random.default_rng(0)
passages = [Passage(generator.integers(1, 2000, length).tolist(), start=1) for length in (20, 150, 40, 300)]
settings = {"model": str(model), "schemes": chosen.scheme, "modes": "eager", "fair_baseline": False}
settings["engine_args"] = {"max_num_batched_tokens": 128, "max_num_seqs": 8}  # so that passages come in chunks
logprobs = {}
for name, env in runners.items():
    plan = make_plan(check_study(settings | {"workloads": [{"name": "room", "concurrency": 2}]}))
    # Only now, as the plan's own vLLM has no Triton and would refuse this runner.
    plan.schemes[-1].settings.env |= env
    plan.variants[-1].server.shared.env |= env
    with served_alone(plan, plan.variants[-1].key) as measurement:
        (process,) = measurement.servers.values()
        assert ("Using V2 Model Runner" in process.log.read_text()) == (name == "V2")
        logprobs[name] = np.concatenate([scored.logprobs for scored in score_passages(process.endpoint, passages)])
        server = Server(measurement)
        tpot = server.time(16, 4, concurrency=2, rounds=2).loc["median_tpot_ms", "value"]
        proof = server.proof
        print(f"{name}: proved {proof.kernel} with {proof.unproved or 'nothing'} unproved; TPOT {tpot:.1f} ms")
        print(f"  and it goes on: {server.prompt('The class', max_tokens=8)!r}", flush=True)
gap = np.abs(logprobs["V1"] - logprobs["V2"])
print(f"{len(gap)} log-probabilities differ by at most {gap.max():.2g} nats, and by {gap.mean():.2g} on average")
