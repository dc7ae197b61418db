"""Finding where a scheme or a checkpoint does its harm, with no server."""

import json
import os
from typing import Any

import pandas as pd

from quantstudy.cache import work_folder
from quantstudy.config.loader import check_study
from quantstudy.config.tasks import PERPLEXITY
from quantstudy.diagnosis import describe_failure
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.files import digest, read_or_set_aside
from quantstudy.planning.planner import make_plan
from quantstudy.planning.schemes import working_dtype
from quantstudy.runs.plan import Plan
from quantstudy.schemes.recipes import exported_recipe, modifiers_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import SENSITIVITY_TOKENS
from quantstudy.stages.preflight import fetch
from quantstudy.stages.quantize import quantize, run_on_devices
from quantstudy.stages.search import require_recipes
from quantstudy.versions import METHOD

_FEWEST_TOKENS = 64


def layer_errors(model: Any, scheme: Any, tokens: int = 4096, **parameters: Any) -> pd.DataFrame:
    """A row for each layer, the worst first, with the KL that the scheme's error there is predicted to add.

    `scheme` is any entry of `schemes`, or a checkpoint's path. `parameters` are a study's.
    """
    if not _FEWEST_TOKENS <= tokens <= SENSITIVITY_TOKENS:
        raise BadInputError(f"`tokens` must lie between {_FEWEST_TOKENS} and {SENSITIVITY_TOKENS:,}.")
    is_path = isinstance(scheme, os.PathLike) or (isinstance(scheme, str) and "/" in scheme)
    alone = {"model": model, "schemes": [{"checkpoint": scheme} if is_path else scheme], "modes": ["eager"]}
    study = check_study(parameters | alone | {"workloads": [], "tasks": [PERPLEXITY], "fair_baseline": False})
    plan = make_plan(study)
    changed = plan.schemes[-1]
    if len(plan.schemes) != 2 or not (changed.recipe or changed.source != plan.model):
        raise BadInputError("`layer_errors` takes one scheme that changes the weights, or one checkpoint.")
    if plan.variants[-1].status == "skipped":
        raise BadInputError(f"`{changed.name}` cannot run here. {plan.variants[-1].reason}")
    fetch(plan.model_copy(update={"tasks": []}))
    plan = require_recipes(plan)
    errors = pd.DataFrame(_scores(plan, plan.schemes[-1], tokens))
    places = errors["layer"].str.extract(r"\.(\d+)\.(.*)")
    errors.insert(1, "block", places[0].astype("Int64"))
    errors.insert(2, "kind", places[1].fillna(errors["layer"].str.rpartition(".")[2]))
    errors["share"] = errors["kl"] / (errors["kl"].sum() or 1)
    errors.attrs["scheme"] = changed.name
    return errors.sort_values("kl", ascending=False)  # the index keeps the model's order


def _scores(plan: Plan, scheme: Scheme, tokens: int) -> list[dict[str, Any]]:
    changed = scheme.weights
    if changed.load == "on-the-fly" and not changed.packing.needs_plugin:  # transformers can load what it can save
        scheme = scheme.with_weights(load="checkpoint")
    recipe = changed.recipe or exported_recipe(changed.source.folder) or {}
    original = plan.schemes[0].weights.model_copy()
    original.is_rotated = "SpinQuantModifier" in dict(modifiers_of(recipe))
    original.working_dtype = working_dtype(original, plan.machine)
    path = work_folder("searches") / f"layers-{digest([original.identity, changed.identity, tokens, METHOD])}.json"
    if not read_or_set_aside(path, json.loads):
        print(f"{scheme.name}: quantizing if need be, and then scoring each layer", flush=True)
        pair = {"original": original.model_dump(mode="json"), "changed": scheme.weights.model_dump(mode="json")}
        job = pair | {"tokens": tokens, "output": str(path)}
        if failure := quantize(scheme, plan, run=None).failure:
            raise ExplainedError(describe_failure(scheme.name, failure))
        if failure := run_on_devices("quantstudy.stages.layer_scorer", job, path.with_suffix(".log"), plan):
            raise ExplainedError(f"The layers of `{scheme.name}` cannot be scored. {failure.error}. See {failure.log}.")
    return json.loads(path.read_bytes())
