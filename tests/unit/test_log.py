"""Reading a log as people keep it, and what the plan and the client make of it."""

import csv
import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import configs, logs
from helpers.scripted_server import Script, as_server, serve
from quantstudy.data import log as log_module
from quantstudy.data.calibration import calibration_entries, calibration_revision, calibration_samples
from quantstudy.data.documents import FIELDS
from quantstudy.data.log import keep_log, log_of
from quantstudy.errors import BadInputError
from quantstudy.planning.describing import describe_plan, plan_as_json
from quantstudy.runs.records import Failure
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer

CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"town": "Graz"}'}}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the weather like in Graz?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sunny", "tool_call_id": "1"},
]
OPTIONS = {"tools": [logs.WEATHER], "temperature": 0.3, "response_format": {"type": "json_object"}}
BODY = {"model": "theirs", "messages": TURNS, "stream": True} | OPTIONS
RESPONSE = {"choices": [{"message": {"role": "assistant", "content": "{}"}}], "usage": {"completion_tokens": 77}}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs.write_config(tmp_path / "model", configs.SMOL_135M)
    (tmp_path / "model/tokenizer_config.json").write_text('{"chat_template": "any"}')

    def plan(rows=None, **parameters):
        if rows:
            logs.write(tmp_path / "log.jsonl", rows)
        return configs.plan_for("model", **{"log": "log.jsonl", "schemes": ["awq"], "modes": "eager"} | parameters)

    return plan


@pytest.mark.parametrize(
    "rows",
    [
        [BODY | {"usage": {"completion_tokens": 77}}],
        [{"request": BODY, "response": RESPONSE}],
        [{"proxy_server_request": json.dumps(BODY), "response": json.dumps(RESPONSE)}],
        [{"custom_id": "a", "body": BODY, "response": {"status_code": 200, "body": RESPONSE}}],
    ],
    ids=["bodies", "gateway", "gateway's table", "batch"],
)
def test_a_request_is_timed_whole_and_its_answer_is_as_long_as_it_was(planned, rows):
    plan = planned(rows)
    sent = Traffic(plan, plan.model, parses_calls=True).requests(plan.workloads[0], 0)
    assert sent.prompts[0] == {"messages": TURNS} | OPTIONS
    assert sent.output_tokens[0] == 77


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 20}, {"max_tokens": 4000}])
def test_every_variant_writes_as_many_tokens_where_the_log_has_no_answers(planned, limit):
    stopping = {"stop": ["."], "ignore_eos": False, "stop_token_ids": [2]}
    plan = planned([{"prompt": f"Case {number}"} | stopping | limit for number in range(5)])
    load = plan.workloads[0]
    script = Script()
    with serve(script) as endpoint:
        BlockTimer(Traffic(plan, plan.model), 1).time_block(as_server(endpoint), load, 0)
    sent = {(body["ignore_eos"], body["max_tokens"]) for body in script.requests}
    assert sent - {(True, 2)} == {(True, min(200, limit.get("max_tokens", 200)))}  # 2 fills the cache
    assert not any(body.keys() & {"stop", "stop_token_ids"} for body in script.requests)


def arriving(count, told):
    """A request a second, of which the first `told` say that their answers had 700 tokens."""
    rows = [{"prompt": f"Case {number}", "timestamp": 1_800_000_000 + number} for number in range(count)]
    return [row | {"completion_tokens": 700} for row in rows[:told]] + rows[told:]


@pytest.mark.parametrize("told", [0, 49])
def test_no_servers_are_counted_for_answers_of_unknown_length(planned, told):
    plan = planned(arriving(100, told))
    assert plan.target_rate is None
    assert "an assumed" in plan.workloads[0].describe()
    assert "Not tested: how many servers you need" in describe_plan(plan)
    with pytest.raises(BadInputError, match="how long most answers were"):
        planned(target_rate=5)
    assert planned(workloads=[{"name": "log", "output_tokens": 300}]).target_rate == pytest.approx(1, rel=0.02)


def test_answers_of_unknown_length_are_as_long_as_the_logs_others(planned):
    plan = planned(arriving(100, told=50))
    assert plan.target_rate == pytest.approx(1, rel=0.02)
    traffic = Traffic(plan, plan.model)
    assert {length for turn in range(5) for length in traffic.requests(plan.workloads[1], turn).output_tokens} == {700}


def test_a_compressed_log_that_is_cut_off_keeps_its_whole_lines_and_counts_the_rest(planned, tmp_path):
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}
    lines = map(json.dumps, [*logs.requests(10), picture, {"input": [1], "model": "embedder"}, BODY])
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()[:-30]))
    plan = planned(log="log.jsonl.gz")
    assert len(log_of(plan).requests) == 10
    for words in ["10 requests", "1 that hold a picture", "1 that are no chat or completion request", "cut off"]:
        assert words in describe_plan(plan)


def test_what_calibrates_never_judges_and_a_conversation_stays_together(planned):
    firsts = logs.requests(50)
    more = [{"role": "assistant", "content": "Well."}, {"role": "user", "content": "Go on."}]
    plan = planned(firsts + [row | {"messages": row["messages"] + more} for row in firsts])
    judging = {item.prompt.user_turns[0] for item in log_of(plan).request_set.items}
    calibrating = {entry.document[0]["content"] for entry in calibration_entries(plan.scheme("awq").calibration)}
    assert calibrating
    assert len(judging) + len(calibrating) == len(judging | calibrating) == 50


def test_slices_are_found_or_named(planned):
    rows = logs.requests(100, russian=0.1, long=0.1, tools=0.2)
    found = log_of(planned(rows)).request_set.sizes
    assert [found[name] for name in ("Russian", "1k to 4k tokens", "tools")] == [8, 8, 16]
    named = log_of(planned(slice_by="metadata.route")).request_set.sizes
    assert named == {"plain": 48, "tools": 16, "russian": 8, "long": 8}
    with pytest.raises(BadInputError, match=r"No row of .* has a value for `slice_by: team`"):
        planned(slice_by="team")


def test_the_plan_says_first_what_it_cannot_test_and_quotes_no_request(planned):
    plan = planned(logs.requests(20, tools=0.5, mark="MARK "))
    problems = describe_plan(plan).split("\n\n")[1]
    assert "Not tested: arc_easy, lambada_openai, gsm8k (no data" in problems
    assert "Not tested: the parsing of tool calls" in problems
    assert "MARK" not in describe_plan(plan) + plan_as_json(plan) + plan.model_dump_json()


def test_own_prompts_are_whole_if_the_context_allows_and_the_plan_counts_the_others(planned, tmp_path):
    logs.write(tmp_path / "long.jsonl", [{"prompt": "word " * count} for count in (1500, 1600, 9000)])
    plan = planned(log=None, workloads=[{"name": "own", "prompts": "long.jsonl"}])
    assert plan.workloads[0].total_tokens == 8192
    assert "1 are cut to 8,160 tokens" in describe_plan(plan)


def test_an_error_keeps_a_private_logs_text_to_itself(planned):
    failure = Failure(stage="timing", error="ValueError: cannot read 'MARK'", meaning="", remedy="", log="")
    assert failure.as_told_of(planned([BODY]).study).error.startswith("ValueError (the log has")
    assert failure.as_told_of(planned(public_log=True).study) == failure


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def prompts_of(plan):
    return [request.prompt for request in log_of(plan).requests]


def few_shot(count):
    """Different requests on three routes, each of which opens with its route's worked example."""
    routes = [f"/api/{'a-long-shared-name/' * 3}{end}" for end in ("sort", "sum", "spell")]
    return [
        {"messages": [user(f"An example of {route}"), assistant("Done."), user(f"Case {number}")], "route": route}
        for number, route in zip(range(count), routes * count, strict=False)
    ]


def test_requests_that_share_an_example_are_conversations_of_their_own_and_long_names_stay_apart(planned):
    rows = few_shot(600)
    log = log_of(planned(rows, slice_by="route"))
    assert len(log.conversations()) == 600
    assert log.request_set.sizes == {row["route"]: 160 for row in rows}


def test_an_example_that_was_once_a_request_joins_no_others(planned):
    rows = few_shot(90)
    plan = planned([{"messages": rows[0]["messages"][:1]}, *rows])
    assert len(log_of(plan).conversations()) == 90


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_a_sample_keeps_conversations_whole_and_routes_in_proportion(planned, monkeypatch, order):
    monkeypatch.setattr(log_module, "MOST_BYTES", 400_000)
    more = [assistant("Well."), user("Go on.")]
    rows = [row | {"messages": row["messages"] + more * turn} for turn in range(3) for row in few_shot(1500)]
    log = log_of(planned(rows[::order], slice_by="route"))
    assert log.share < 0.3
    assert {tuple(len(prompt.document) for prompt in turns) for turns in log.conversations()} == {(3, 5, 7)}
    shares = [count / len(log.requests) for count in Counter(request.label for request in log.requests).values()]
    assert shares == pytest.approx([1 / 3] * 3, abs=0.07)


def test_a_request_that_came_twice_judges_once_and_then_never_calibrates(planned):
    firsts = logs.requests(100)
    longer = [{"messages": [*row["messages"], assistant("Well."), user("Go on.")]} for row in firsts]
    plan = planned(firsts + longer + firsts * 2)
    judging = [item.prompt for item in log_of(plan).request_set.items]
    assert len({prompt.text for prompt in judging}) == len(judging)
    calibrating = [entry.document for entry in calibration_entries(plan.scheme("awq").calibration)]
    assert calibrating
    assert not any(turns[: len(prompt.document)] == prompt.document for turns in calibrating for prompt in judging)


def test_only_requests_count_for_the_rate_even_those_that_cannot_be_sent(planned):
    picture = {"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}])]}
    rows = []
    for number, request in enumerate(logs.requests(60)):
        others = [
            {"path": "/health", "text": "ok"},
            {"input": "Some words", "model": "embedder"},
            {"url": "/v1/embeddings", "messages": [user("Some words")]},
            {"id": f"r{number}", "response": RESPONSE},
        ]
        asked = (picture if number % 2 else request) | {"id": f"r{number}", "request_time": 0.1 + number % 7 / 50}
        rows += [row | {"timestamp": 1_800_000_000 + number / 2} for row in [asked, *others]]
    plan = planned(rows)
    assert log_of(plan).left_out == {
        "are no chat or completion request": 240,
        "hold a picture, a sound or a file": 30,
    }
    assert "2 requests/s, by the times in `timestamp`" in describe_plan(plan)


def test_the_rate_comes_from_the_column_that_is_found_or_named(planned):
    rows = [
        {"request_created_at": f"2026-03-02T09:00:{number / 2:06.3f}Z", "offset_s": number / 4, "request_body": row}
        | {"completion_tokens": 9}
        for number, row in enumerate(logs.requests(40))
    ]
    assert planned(rows, time_column="offset_s").target_rate == 4
    assert planned([row | {"offset_s": None} for row in rows]).target_rate == 2


SHAPING = {"logit_bias": {"5": -100}, "stop_token_ids": [2], "min_tokens": 4, "bad_words": ["no"], "seed": 1}
PREFILLED = {"messages": [user("Hi"), assistant("Dear")], "continue_final_message": True}
HELLO = {"messages": [user("Hi")]}


@pytest.mark.parametrize(
    ("row", "body"),
    [
        (HELLO | SHAPING | {"n": 1, "echo": False, "user": "me"}, HELLO | SHAPING),
        (HELLO | {"extra_body": {"guided_choice": ["a"]}}, HELLO | {"structured_outputs": {"choice": ["a"]}}),
        (HELLO | {"guided_json": '{"type": "object"}'}, HELLO | {"structured_outputs": {"json": {"type": "object"}}}),
        (PREFILLED | {"add_generation_prompt": False}, PREFILLED | {"add_generation_prompt": False}),
        (PREFILLED | {"response": " Sir"}, PREFILLED),
        ({"text": "A note"} | HELLO | {"temperature": "0,7"}, HELLO | {"temperature": 0.7}),
        (HELLO | {"response": '{"temperature": 21}'}, HELLO),
        ({"messages": {}, "proxy_server_request": HELLO}, HELLO),
        ({"input": json.dumps([user("Hi")]), "model_parameters": '{"top_p": 0.5}'}, HELLO | {"top_p": 0.5}),
        ({"prompt": "Once", "text": "upon a time"}, {"prompt": "Once"}),
    ],
)
def test_a_row_is_sent_as_it_came_and_needs_no_converter(planned, monkeypatch, tmp_path, row, body):
    monkeypatch.setattr("quantstudy.planning.planner.as_chat_requests", None)
    assert [prompt.body for prompt in prompts_of(planned([row]))] == [body]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([row, cells])
    assert [prompt.body for prompt in prompts_of(planned(log="log.csv"))] == [body]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 4}, "set `n`"),
        ({"use_beam_search": True}, "set `use_beam_search`"),
        ({"echo": True}, "set `echo`"),
        ({"temperature": "warm"}, "have the wrong kind of value in `temperature`"),
        ({"max_tokens": "1.200"}, "have no count of tokens, in digits alone, in `max tokens`"),
        ({"tools": "get_weather"}, "have the wrong kind of value in `tools`"),
        ({"messages": "[{'role': 'user'}]"}, "have a malformed message"),
        ({"messages": None, "prompt": [1, 2]}, "hold several prompts, or token ids"),
        ({"usage": {"prompt_tokens": 5000}}, "hold far less text"),
    ],
)
def test_a_row_that_cannot_be_sent_as_it_came_is_counted_with_its_reason(planned, fields, reason):
    plan = planned([HELLO | fields, *logs.requests(3)])
    assert len(prompts_of(plan)) == 3
    assert f"left out: 1 that {reason}" in describe_plan(plan)


def test_every_field_of_vllms_requests_is_passed_on_or_is_known_to_leave_the_answer_alone():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    read_apart = {"messages", "prompt", "max_tokens", "max_completion_tokens"}
    plumbing = {"model", "user", "priority", "request_id", "session_id", "cache_salt"}
    plumbing |= {"stream", "stream_options", "stream_interval", "kv_transfer_params", "ec_transfer_params"}
    of_rows_left_out = {"length_penalty", "media_io_kwargs", "mm_processor_kwargs", "mm_payload"}
    theirs = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields}
    reporting = {name for name in theirs if "logprob" in name or name.startswith(("return_", "routed_experts"))}
    retired = {"functions", "best_of", *(name for name in FIELDS if name.startswith("guided_"))}
    assert theirs - read_apart - plumbing - of_rows_left_out - reporting == FIELDS.keys() - retired


def test_requests_to_other_apis_become_the_chat_requests_that_vllm_makes_of_them(planned):
    function = logs.WEATHER["function"]
    schema = function["parameters"]
    anthropic = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            TURNS[1],
            assistant([{"type": "tool_use", "id": "1", "name": "get_weather", "input": {"town": "Graz"}}]),
            user([{"type": "tool_result", "tool_use_id": "1", "content": "Sunny"}]),
        ],
        "tools": [{"name": "get_weather", "description": function["description"], "input_schema": schema}],
        "tool_choice": {"type": "any"},
        "stop_sequences": ["END"],
        "max_tokens": 50,
        "temperature": 0.3,
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            TURNS[1],
            {"type": "function_call", "call_id": "1"} | CALL["function"],
            {"type": "function_call_output", "call_id": "1", "output": "Sunny"},
        ],
        "tools": [{"type": "function"} | function],
        "tool_choice": "required",
        "max_output_tokens": 50,
        "temperature": 0.3,
    }
    structured = {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "town", "schema": schema}}}
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hmm " * 100}]}
    rows = [
        {"request": anthropic, "response": thought},
        {"custom_id": "a", "url": "/v1/responses", "body": responses},
        structured,
        {"input": "And then?", "previous_response_id": "resp_1"},
        HELLO | {"system": [{"type": "unheard of"}]},
    ]
    plan = planned(rows)
    first, second, third = prompts_of(plan)
    for prompt in (first, second):
        assert prompt.document == TURNS
        assert prompt.options["tools"][0]["function"].items() >= function.items()
        assert (prompt.options["tool_choice"], prompt.options["temperature"], prompt.max_tokens) == (
            "required",
            0.3,
            50,
        )
    assert (first.options["stop"], first.logged_tokens) == (["END"], 100)
    assert third.body == HELLO | {"structured_outputs": {"json": schema}}
    assert list(log_of(plan).left_out) == [
        "continue a response that only their server had stored",
        "vLLM refuses as requests to its `anthropic` API",
    ]


@pytest.mark.parametrize(
    "row",
    [
        HELLO | {"response": {"choices": [{"message": assistant("Yes") | {"reasoning": "hmm " * 1000}}]}},
        {"messages": [user("Hi"), assistant("Yes") | {"reasoning_content": "hmm " * 1000}]},
        HELLO | {"response": "Yes", "reasoning": "hmm " * 1000},
        {"prompt": "Hi", "response": {"choices": [{"text": "hmm " * 1000 + "Yes"}]}},
        HELLO | {"usage_details": {"input": 9, "output": 1001}},
    ],
)
def test_all_that_the_model_wrote_counts_in_an_answers_length(planned, row):
    assert prompts_of(planned([row]))[0].logged_tokens == 1001


def test_adapters_are_listed_as_not_tested(planned):
    plan = planned([HELLO | {"model": "sql"}], engine_args={"enable_lora": True, "lora_modules": ["sql=org/sql"]})
    assert "Not tested: the LoRA adapters" in describe_plan(plan)


@pytest.mark.parametrize("fewest", [100, 900])
def test_a_log_of_placeholders_is_offered_as_a_trace(planned, fewest):
    rows = [{"messages": [user("hidden")], "usage": {"prompt_tokens": fewest + number}} for number in range(9)]
    with pytest.raises(BadInputError, match=r"placeholders.*trace: FILE"):
        planned(rows)


class Words:
    chat_template = bos_token_id = eos_token_id = None

    def encode(self, text, add_special_tokens=True):
        return text.split()


def test_calibration_reaches_many_conversations_past_a_shared_system_prompt(planned):
    system = {"role": "system", "content": " ".join(f"rule{number}" for number in range(900))}
    asks = [" ".join(f"word{number}-{place}" for place in range(150)) + f" END{number}" for number in range(600)]
    plan = planned([{"messages": [system, user(ask)]} for ask in asks])
    words = [word for sample in calibration_samples(plan.scheme("awq").calibration, Words(), 0) for word in sample]
    assert sum(word.startswith("END") for word in words) > 70  # in three quarters of the text
    assert sum(word.startswith("rule") for word in words) < len(words) / 8
    assert "120 conversations that never judge" in describe_plan(plan)


@pytest.mark.parametrize("source", ["log.jsonl", "./copy.jsonl"])
def test_the_log_as_a_source_of_calibration_is_its_share_that_never_judges(planned, source):
    share = planned(logs.requests(50)).scheme("awq").calibration
    shutil.copy("log.jsonl", "copy.jsonl")
    assert planned(calibration={"source": source}).scheme("awq").calibration.source == share.source
    plan = planned(schemes=[{"scheme": "awq", "calibration": {"source": source}}])
    assert plan.schemes[-1].calibration.source == share.source


def test_a_scheme_is_skipped_if_another_file_holds_the_requests_that_judge_it(planned, tmp_path):
    rows = logs.requests(50)
    plan = planned(rows, calibration={"source": logs.write(tmp_path / "part.jsonl", rows[:30])})
    assert "requests of the log that judge it" in plan.variants[-1].reason


def test_planning_writes_nothing_and_the_run_keeps_what_was_planned(planned, tmp_path, monkeypatch):
    plan = planned([row | SHAPING | {"response": "Well."} for row in logs.requests(50)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.jsonl", "model"]
    revision = log_of(plan).revision
    keep_log(plan)
    assert (plan.folder / ".log").stat().st_mode & 0o777 == 0o700
    Path("log.jsonl").unlink()
    monkeypatch.setattr(log_module, "_in_memory", {})  # as in a stage's process
    weights = plan.scheme("awq").weights
    assert calibration_revision(weights.calibration) == weights.calibration_revision
    assert log_of(plan).revision == revision


def test_the_items_of_a_log_in_several_files_do_not_name_them(planned, tmp_path):
    (tmp_path / "logs").mkdir()
    rows = logs.requests(8)
    for name, part in {"acme, ltd": rows[:4], "other": rows[4:]}.items():
        logs.write(tmp_path / f"logs/{name}.jsonl", part)
    names = [request.name for request in log_of(planned(log="logs")).requests]
    assert names == [f"file {file}, line {line}" for file in (1, 2) for line in range(1, 5)]
