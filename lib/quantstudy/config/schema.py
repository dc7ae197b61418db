"""A JSON Schema of study files, for editors. It allows the short forms; `plan` remains the judge."""

import json
from typing import Any

from quantstudy.config.study import Study
from quantstudy.config.sweeps import SWEPT_OPTIONS

_HAVE_SHORT_FORMS = ("Calibration", "SchemeEntry", "Task", "Budget")
_CAN_BE_OFF = ("precision", "slo", "limit", "accuracy_budget", "tasks", "workloads", "divergence_tokens", "restarts")


def study_schema() -> str:
    """The schema as JSON text."""
    schema = _loosen(Study.model_json_schema())
    for section in [schema, *schema["$defs"].values()]:
        section["additionalProperties"] = False
    for name in _HAVE_SHORT_FORMS:
        schema["$defs"][name]["type"] = ["object", "string", "number"]
    calibration = schema["$defs"]["Calibration"]["properties"]
    for options, names in [
        (schema["$defs"]["SchemeEntry"]["properties"], SWEPT_OPTIONS),
        (calibration, [*calibration]),
    ]:
        for name in names:
            options[name] = {"anyOf": [options[name], {"type": "array", "items": options[name]}]}
    for name in _CAN_BE_OFF:
        schema["properties"][name] = {"anyOf": [schema["properties"][name], {"enum": [False, "off", None]}]}
    schema["properties"]["workloads"]["anyOf"].append({"const": "auto"})
    schema["properties"]["workloads"]["anyOf"][0]["anyOf"][0]["default"] = "auto"
    for name in ("input_tokens", "output_tokens"):  # a range
        schema["$defs"]["WorkloadEntry"]["properties"][name]["anyOf"].append({"type": ["string", "object"]})
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["serve"]}]
    del schema["$defs"]["Task"]["required"]  # its file can name it
    schema["$defs"]["Budget"]["properties"]["recovery"]["anyOf"].append({"type": "string", "pattern": "%$"})
    schema["properties"]["precision"]["anyOf"].append({"type": "string", "pattern": "%$"})
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema, indent=1)


def _loosen(node: Any) -> Any:
    """Widens a schema to the short forms: one item for a list of it, and a number as a variable's value."""
    if isinstance(node, list):
        return [_loosen(item) for item in node]
    if not isinstance(node, dict):
        return node
    names = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    node = {names.get(key, key): _loosen(value) for key, value in node.items() if key != "title"}
    if node.get("additionalProperties") == {"type": "string"}:
        node["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    return {"anyOf": [node, node["items"]]} if node.get("type") == "array" else node
