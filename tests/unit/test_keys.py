"""Each input of a study is changed in turn: every result that read it gets a new key, and no other does."""

import json

import pytest
from helpers import configs, logs
from quantstudy.config.study import Study
from quantstudy.stages.search import _key_of

SCHEMES = ["baseline", "awq", "tuned", "auto"]
WEIGHTS = {"weights awq", "weights auto"}
SERVERS = {f"server {name}" for name in SCHEMES}
PREDICTIONS = {f"predictions {name}" for name in SCHEMES}
TIMINGS = {"timing chat", "timing replay", "rate chat", "rate replay"}
READ_TASKS = {"task builtin", "task quiz"}
TASKS = READ_TASKS | {"task builtin_chat"}
EVERY_SERVER = SERVERS | TIMINGS | {"search"}
EVERY_RESULT = EVERY_SERVER | PREDICTIONS | TASKS
CALIBRATED = WEIGHTS | {"server awq", "server auto", "predictions awq", "predictions auto", "search"}

CHAT = {"name": "chat", "input_tokens": 64, "output_tokens": 8}
REPLAY = {"name": "replay", "trace": "trace.csv"}
QUIZ = {"name": "quiz", "file": "quiz.jsonl"}
TUNED = {"name": "tuned", "scheme": "baseline", "engine_args": {"config": "vllm.yaml", "chat_template": "chat.jinja"}}
STUDY = {
    "model": "model",
    "schemes": ["awq", TUNED, "auto"],
    "calibration": {"source": "texts"},
    "workloads": [CHAT, REPLAY],
    "tasks": ["builtin", QUIZ],
    "modes": "eager",
}
FILES = {
    "model/config.json": json.dumps(configs.LLAMA_8B),
    "model/tokenizer_config.json": "{}",
    "texts/train.jsonl": '{"text": "one two"}\n',
    "trace.csv": "seconds,input_tokens,output_tokens\n0,10,5\n1,20,5\n",
    "quiz.jsonl": '{"question": "1 + 1", "answer": "2"}\n',
    "vllm.yaml": "kv-cache-dtype: auto\n",
    "chat.jinja": "{{ messages }}",
}

# They add evidence, judge it, or say where and whether work is done.
READ_BY_NONE = {
    "name": "other",
    "output_dir": "elsewhere",
    "rounds": 30,
    "precision": 0.01,
    "timing_seconds": 5,
    "restarts": 2,
    "control": True,
    "fair_baseline": True,
    "profile": True,
    "price_per_hour": 2,
    "limit": 7,
    "accuracy_seconds": 5,
    "race": True,
    "memory_gb": 500,
    "start_timeout": 60,
    "executor": "ray",
    "devices": [0],
    "public_log": True,
}
PARAMETERS = [
    *[({name: value}, set()) for name, value in READ_BY_NONE.items()],
    ({"target_rate": 5, "price_per_hour": 1}, set()),
    ({"ray_address": "127.0.0.1:6379", "executor": "ray"}, set()),
    ({"modes": "eager, compiled"}, PREDICTIONS | TASKS),
    ({"dtype": "float16"}, EVERY_RESULT | WEIGHTS),
    ({"trust_remote_code": True}, EVERY_RESULT | WEIGHTS),
    ({"tensor_parallel": 2}, EVERY_RESULT),
    ({"pipeline_parallel": 2}, EVERY_SERVER),
    ({"gpu_memory_utilization": 0.8}, EVERY_SERVER),
    ({"engine_args": {"max_num_seqs": 64}}, EVERY_SERVER),
    ({"engine_args": {"hf_overrides": {"rms_norm_eps": 1e-3}}}, EVERY_RESULT),
    ({"env": {"NCCL_DEBUG": "INFO"}}, EVERY_SERVER),
    ({"env": {"VLLM_BATCH_INVARIANT": "1"}}, EVERY_RESULT),
    ({"reference": "tuned"}, TIMINGS | TASKS | {"search"}),
    ({"seed": 1}, CALIBRATED | TIMINGS | TASKS),
    ({"add_bos": False}, CALIBRATED | READ_TASKS),
    ({"calibration": {"source": "texts", "samples": 8}}, CALIBRATED),
    ({"accuracy_budget": {"recovery": 95}}, {"search"}),
    ({"slo": {"ttft_ms": 100}}, {"rate chat", "rate replay"}),
    ({"confirm_seconds": 5}, {"rate chat", "rate replay"}),
    ({"workloads": [CHAT | {"output_tokens": 9}, REPLAY]}, {"timing chat", "rate chat", "search"}),
    ({"workloads": [CHAT | {"concurrency": 64}, REPLAY]}, {"timing chat", "rate chat", "rate replay", "search"}),
    ({"tasks": ["builtin", QUIZ | {"max_gen_tokens": 3}]}, {"task quiz"}),
    ({"chat_template": True}, {"task quiz"}),
    ({"divergence_tokens": 100}, READ_TASKS),
    ({"context_length": 1024}, {"task quiz", "task builtin_chat"}),
    (
        {"schemes": [{"scheme": "awq", "name": "awq", "group_size": 64}, TUNED, "auto"]},
        {"weights awq", "server awq", "predictions awq"},
    ),
]
CONTENTS = [
    ("model/config.json", json.dumps(configs.LLAMA_8B | {"rope_theta": 5.0}), EVERY_RESULT | WEIGHTS),
    ("model/tokenizer_config.json", '{"chat_template": "x"}', EVERY_RESULT | WEIGHTS),
    ("texts/train.jsonl", '{"text": "two one"}\n', CALIBRATED),
    ("trace.csv", "seconds,input_tokens,output_tokens\n0,20,5\n1,10,5\n", {"timing replay", "rate replay"}),
    ("quiz.jsonl", '{"question": "1 + 1", "answer": "3"}\n', {"task quiz"}),
    ("vllm.yaml", "kv-cache-dtype: fp8\n", {"server tuned", "predictions tuned"}),
    ("chat.jinja", "{{ messages[0] }}", {"server tuned", "predictions tuned"}),
    ("quiz.jsonl", '{"answer": "2",   "question": "1 + 1"}', set()),
]
IN_CHAT_FORMAT = [{"chat_template_kwargs": {"style": "short"}}]
# These need a hub, a model that thinks, or lm-eval: test_hub.py, test_thinking.py and real/test_own_tasks.py have them.
ELSEWHERE = {"model", "serve", "revision", "thinking_tokens", "data_dir", "task_dir", "from_serve", "repeats"}
ELSEWHERE.add("max_size")  # which only sets the `size` of an entry, as test_fit.py shows


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


def keys(**change):
    plan = configs.plan_for(gpus="H100x2", **STUDY | change)
    stored = plan.cache_keys
    kinds = {"server": stored.schemes, "predictions": stored.predictions, "task": stored.tasks}
    kinds |= {"timing": stored.timings, "rate": stored.searches}
    kinds["weights"] = {name: plan.scheme(name).weights.identity for name in ("awq", "auto")}
    found = {f"{kind} {name}": key for kind, by_name in kinds.items() for name, key in by_name.items()}
    return found | {"search": _key_of(plan.scheme("auto"), plan)}


def changed(before, after):
    return {result for result, key in before.items() if after[result] != key}


def test_no_parameter_is_left_out():
    changes = [*IN_CHAT_FORMAT, *(change for change, _ in PARAMETERS)]
    assert {name for change in changes for name in change} | ELSEWHERE | {"log", "slice_by", "time_column"} == set(
        Study.model_fields
    )


@pytest.mark.parametrize(("change", "readers"), PARAMETERS, ids=[str(change)[:60] for change, _ in PARAMETERS])
def test_a_parameter(change, readers):
    assert changed(keys(), keys(**change)) == readers


@pytest.mark.parametrize(("file", "text", "readers"), CONTENTS, ids=[file for file, _, _ in CONTENTS])
def test_the_content_of_a_file(tmp_path, file, text, readers):
    before = keys()
    (tmp_path / file).write_text(text)
    assert changed(before, keys()) == readers


@pytest.mark.parametrize("change", IN_CHAT_FORMAT, ids=str)
def test_what_shapes_only_the_chat_format(change):
    assert changed(keys(), keys(**change)) == TASKS - {"task quiz"}
    assert changed(keys(chat_template=True), keys(chat_template=True, **change)) == TASKS


def test_a_log_and_its_slices(tmp_path):
    with_log = {"log": "log.jsonl", "workloads": [CHAT, "log"], "calibration": {}}
    rows = logs.requests(40)
    logs.write(tmp_path / "log.jsonl", rows)
    before = keys(**with_log)
    assert "task log" in changed(before, keys(**with_log, slice_by="metadata.route")) <= CALIBRATED | {"task log"}
    logs.write(tmp_path / "log.jsonl", [row | {"user": "not sent"} for row in rows])
    assert changed(before, keys(**with_log)) == set()
    logs.write(tmp_path / "log.jsonl", [row | {"top_p": 0.5} for row in rows])
    assert changed(before, keys(**with_log)) == CALIBRATED | {"task log", "timing log", "rate log"}
