"""Reading a log as people keep it, and what the plan and the client make of it."""

import gzip
import json

import pytest
from helpers import configs, logs
from quantstudy.data.calibration import calibration_entries
from quantstudy.data.log import log_of
from quantstudy.errors import BadInputError
from quantstudy.planning.describing.text import describe_plan, plan_as_json
from quantstudy.runs.records import Failure
from quantstudy.speed.traffic import Traffic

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
        [{"custom_id": "a", "response": {"status_code": 200, "body": RESPONSE}}, {"custom_id": "a", "body": BODY}],
    ],
    ids=["bodies", "gateway", "gateway's table", "batch"],
)
def test_a_request_is_timed_whole_and_its_answer_is_as_long_as_it_was(planned, rows):
    plan = planned(rows)
    sent = Traffic(plan.study, plan.model, parses_calls=True).requests(plan.workloads[0], 0)
    assert sent.prompts[0] == {"messages": TURNS} | OPTIONS
    assert sent.output_tokens[0] == 77


def test_a_compressed_log_that_is_cut_off_keeps_its_whole_lines_and_counts_the_rest(planned, tmp_path):
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}
    lines = map(json.dumps, [*logs.requests(10), picture, {"input": [1], "model": "embedder"}, BODY])
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()[:-30]))
    plan = planned(log="log.jsonl.gz")
    assert len(log_of(plan.study).requests) == 10
    for words in ["10 requests", "1 that hold a picture", "1 that are no chat or completion request", "cut off"]:
        assert words in describe_plan(plan)


def test_what_calibrates_never_judges_and_a_conversation_stays_together(planned):
    firsts = logs.requests(50)
    more = [{"role": "assistant", "content": "Well."}, {"role": "user", "content": "Go on."}]
    plan = planned(firsts + [row | {"messages": row["messages"] + more} for row in firsts])
    judging = {item.prompt.user_turns[0] for item in log_of(plan.study).request_set.items}
    calibrating = {entry.document[0]["content"] for entry in calibration_entries(plan.scheme("awq").calibration)}
    assert calibrating
    assert len(judging) + len(calibrating) == len(judging | calibrating) == 50


def test_slices_are_found_or_named(planned):
    rows = logs.requests(100, russian=0.1, long=0.1, tools=0.2)
    found = log_of(planned(rows).study).request_set.sizes
    assert [found[name] for name in ("Russian", "1k to 4k tokens", "tools")] == [8, 8, 16]
    named = log_of(planned(slice_by="metadata.route").study).request_set.sizes
    assert named == {"plain": 48, "tools": 16, "russian": 8, "long": 8}
    with pytest.raises(BadInputError, match=r"No row of .* has a value for `slice_by: team`"):
        planned(slice_by="team")


def test_the_plan_says_first_what_it_cannot_test_and_quotes_no_request(planned):
    plan = planned(logs.requests(20, tools=0.5, mark="MARK "))
    problems = describe_plan(plan).split("\n\n")[1]
    assert "Not tested: arc_easy, lambada_openai, gsm8k (no data" in problems
    assert "Not tested: tool calls" in problems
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
