"""Does the plan size the default config of every text-generation architecture that vLLM and transformers know?"""

import warnings

import torch
import transformers
from common import options
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.hardware import detect_machine
from quantstudy.planning.planner import make_plan
from quantstudy.processes.inspector import inspecting
from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS, _TRANSFORMERS_SUPPORTED_MODELS

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
chosen = options(__doc__, gpus="9.0,141,1", only="")
machine = detect_machine(chosen.gpus)
known = [name for name in _TEXT_GENERATION_MODELS | _TRANSFORMERS_SUPPORTED_MODELS if hasattr(transformers, name)]
outcomes: dict[str, list[str]] = {}

with inspecting():
    for name in chosen.only.split(",") if chosen.only else sorted(known):
        model_class = getattr(transformers, name)
        try:
            config = model_class.config_class(architectures=[name])
            config.save_pretrained(chosen.folder / name)
            with torch.device("meta"):
                parameters = model_class(config).num_parameters()
        except Exception:
            outcomes.setdefault("transformers cannot build its own default config", []).append(name)
            continue
        workloads = [{"name": "short", "input_tokens": 16, "output_tokens": 4}]
        settings = {"schemes": [], "modes": "eager", "tasks": [], "workloads": workloads}
        study = check_study({"model": str(chosen.folder / name)} | settings)
        try:
            plan = make_plan(study, machine)
        except BadInputError as refusal:
            outcomes.setdefault("refused as bad input", []).append(name)
            print(f"{name}: {refusal}", flush=True)
            continue
        shape = plan.model.shape
        if abs(shape.parameters / parameters - 1) > 0.01:
            outcome = "MORE THAN 1% OFF"
        elif plan.schemes[0].footprint:
            outcome = "within 1%, with vLLM's layout of the cache"
        else:
            outcome = "within 1%; skipped before its cache is laid out"
        outcomes.setdefault(outcome, []).append(name)
        print(
            f"{name}: {shape.parameters / parameters:.4f} {plan.variants[0].reason[:300]}",
            flush=True,
        )

for outcome, names in outcomes.items():
    print(f"{len(names)}: {outcome}: {', '.join(names)}")
