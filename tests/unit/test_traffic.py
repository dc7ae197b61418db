"""Shared prefixes, ranges, traces and conversations, from the study's keys to what a server receives."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import logs
from helpers.configs import SMOL_135M, plan_for, write_config
from helpers.scripted_server import Script, as_server, serve
from quantstudy.data.traces import hashed_tokens, mean_rate, read_trace
from quantstudy.errors import BadInputError
from quantstudy.planning.describing import describe_plan
from quantstudy.speed.traffic import Traffic, tokenize_prompts
from quantstudy.speed.turns import BlockTimer

MOONCAKE = "\n".join(
    json.dumps({"timestamp": 5000 + time, "input_length": tokens, "output_length": out, "hash_ids": ids})
    for time, tokens, out, ids in [(0, 600, 5, [7, 1]), (250, 700, 9, [7, 2]), (1000, 30, 3, [3])]
)
TRACES = {
    "mooncake.jsonl": MOONCAKE,
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-01 10:00:01.0000000,30,3\n"
    "2024-05-01 10:00:00.0000000,600,5\n2024-05-01 10:00:00.2500000,700,9\n",
    "burst.csv": "Timestamp;Model;Request tokens;Response tokens\r\n8;a;600;5\r\n8.1;a;9;0\r\n8.25;a;700;9\r\n9;a;30;3",
}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TRACES.items():
        (tmp_path / name).write_text(text)

    def plan(**workload):
        return plan_for(write_config(tmp_path / "model", SMOL_135M), schemes=[], workloads=[{"name": "w"} | workload])

    return plan


def sent(plan, round=0):
    return Traffic(plan, plan.model).requests(plan.workloads[0], round)


@pytest.mark.parametrize("name", TRACES)
def test_each_kind_of_trace_gives_the_same_requests(planned, tmp_path, name):
    assert [request[:3] for request in read_trace(tmp_path / name).items] == [(600, 5, 0), (700, 9, 0.25), (30, 3, 1)]


@pytest.mark.parametrize(("load", "due"), [({}, [0, 0.25, 1, 1.5]), ({"rate": 4}, [0, 0.125, 0.5, 0.75])])
def test_a_trace_is_replayed_at_its_own_pace_or_at_a_rate(planned, load, due):
    plan = planned(trace="mooncake.jsonl", requests=4, **load)
    assert Traffic(plan, plan.model).arrivals(plan.workloads[0], 0) == pytest.approx(due)


def test_a_quiet_stretch_of_a_trace_is_sent_at_the_rate_that_is_asked_for(planned, tmp_path):
    (tmp_path / "night.csv").write_text("seconds,input_length,output_length\n0,5,5\n90.5,5,5\n91,5,5\n92,5,5")
    plan = planned(trace="night.csv", requests=2, rate=10)
    assert Traffic(plan, plan.model).arrivals(plan.workloads[0], 0) == pytest.approx([0, 0.1])
    assert read_trace(tmp_path / "night.csv").items[-1].seconds == 92


def test_a_server_receives_a_traces_lengths_and_its_shared_blocks(planned):
    plan = planned(trace="mooncake.jsonl", requests=4, rate=50)
    script = Script()
    with serve(script) as endpoint:
        server = as_server(endpoint)
        block = BlockTimer(Traffic(plan, plan.model), 1).time_block(server, plan.workloads[0], 0)
    assert sorted((len(body["prompt"]), body["max_tokens"]) for body in script.requests) == [
        (30, 3),
        (600, 5),
        (600, 5),
        (700, 9),
    ]
    assert (block.output_lengths, block.output_tokens) == ([5, 9, 3, 5], 5.5)
    first, second, _, next_lap = sent(plan).prompts
    assert first[:512] == second[:512] != next_lap[:512]
    assert first[512:520] != second[512:520]
    assert "--enable-prefix-caching" in plan.variants[0].command.words


def test_the_plan_says_whether_a_traces_times_are_used(planned):
    assert "at 2 times its 2 requests/s" in describe_plan(planned(trace="azure.csv", rate=4))
    assert "Its times are not used" in describe_plan(planned(trace="azure.csv", concurrency=2))


def test_prefixes_are_shared_in_turn_and_count_within_a_range_of_lengths(planned):
    plan = planned(input_tokens="50-60", output_tokens={"min": 2, "max": 4}, prefix_tokens=40, prefixes=3, requests=90)
    prompts, lengths, *_ = sent(plan)
    assert ({len(prompt) for prompt in prompts}, set(lengths)) == (set(range(50, 61)), {2, 3, 4})
    assert len({tuple(prompt[:40]) for prompt in prompts + sent(plan, round=1).prompts}) == 3
    assert len({tuple(prompt[40:]) for prompt in prompts}) == 90


def test_a_conversation_goes_on_turn_by_turn_with_its_own_lengths(planned, tmp_path):
    texts = ["a", "b b b b", "c c", "d d d"]
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    plan = planned(prompts="chat.jsonl", by_turn=True, requests=4, concurrency=1)
    tokenizer = SimpleNamespace(
        chat_template="any",
        apply_chat_template=lambda turns, **_: " ".join(turn["content"] for turn in turns),
        encode=lambda text, **_: [ord(word) for word in text.split()],
    )
    tokenize_prompts(plan.workloads[0], plan, plan.model, tokenizer)
    prompts, lengths, *_ = sent(plan)
    assert ([prompt["messages"] for prompt in prompts], lengths) == ([turns[:1], turns[:3]] * 2, [4, 3] * 2)
    assert sent(plan).passes == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"prompts": "azure.csv"}, "give it as a workload's `trace`"),
        ({"prompts": "mooncake.jsonl"}, "give it as a workload's `trace`"),
        ({"input_tokens": 100, "prefix_tokens": 100}, "counts within"),
        ({"input_tokens": "90-10"}, "turn it round"),
        ({"trace": "azure.csv", "prefix_tokens": 5}, "keep one"),
        ({"by_turn": True}, "name their file"),
    ],
)
def test_traffic_that_cannot_be_sent_is_refused(planned, workload, message):
    with pytest.raises(BadInputError, match=message):
        planned(**workload)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("0;4.1E+03;5", "digits alone"), ("0;7;5\n0,5;7;5", "plain numbers"), ("45413.41;7;5\n45413.42;7;5", "days")],
)
def test_numbers_as_a_spreadsheet_has_changed_them_are_refused(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(f"timestamp;input_tokens;output_tokens\n{rows}")
    with pytest.raises(BadInputError, match=message):
        read_trace(tmp_path / "a.csv")


@pytest.mark.parametrize(("block", "step", "unit"), [(16, 0.5, "s"), (512, 500, None)])
def test_the_blocks_of_a_trace_say_whose_it_is(tmp_path, block, step, unit):
    ids = list(range(-(-1100 // block)))
    rows = [{"timestamp": step * at, "input_length": 1100, "output_length": 5, "hash_ids": ids} for at in range(9)]
    requests = read_trace(Path(logs.write(tmp_path / "trace.jsonl", rows)), unit).items
    assert (hashed_tokens(requests), mean_rate(requests)) == (block, pytest.approx(2))


def test_only_requests_count_for_a_traces_rate_and_its_column_of_times_is_named(tmp_path):
    kinds = [{"prompt_tokens": 9, "completion_tokens": 5}, {"prompt_tokens": 9}, {}]
    rows = [
        {"sent": 1_772_359_200 + step / 2, "request_time": step % 7 / 9, "usage": usage}
        for step in range(9)
        for usage in kinds
    ]
    trace = read_trace(Path(logs.write(tmp_path / "a.jsonl", rows)))
    assert mean_rate(trace.items) == 2
    assert "18 left out, as failed or without tokens; the times are those of `sent`" in trace.describe()


def test_a_request_that_was_served_but_not_counted_is_refused(tmp_path):
    rows = [{"prompt": "A", "status": 200, "usage": {"prompt_tokens": 9, "completion_tokens": 5}}]
    with pytest.raises(BadInputError, match=r"line 2.*no count of tokens"):
        read_trace(Path(logs.write(tmp_path / "a.jsonl", [*rows, {"prompt": "B", "status": 200}])))


def test_a_workload_names_its_traces_column_of_times(planned, tmp_path):
    (tmp_path / "a.csv").write_text("offset,isl,osl\n0,5,5\n250,5,5\n500,5,5")
    with pytest.raises(BadInputError, match=r"`offset`.*`time_unit`"):
        planned(trace="a.csv")
    assert planned(trace="a.csv", time_column="Offset", time_unit="ms").workloads[0].rate == 4


@pytest.mark.parametrize(
    "text",
    [
        *TRACES.values(),
        "isl,osl\n9,5\n7,5",
        "ts,isl,osl\n" + "".join(f"{1_772_359_200_000 + step // 3},{step + 1},5\n" for step in range(3000)),
    ],
    ids=range(5),
)
def test_a_trace_that_is_reduced_to_times_and_lengths_is_read_back_the_same(tmp_path, text):
    path = tmp_path / ("a.jsonl" if text.startswith("{") else "a.csv")
    path.write_text(text)
    requests = read_trace(path).items
    reduced = logs.write(tmp_path / "reduced.jsonl", [request._asdict() for request in requests])
    assert read_trace(Path(reduced)).items == requests


def test_two_columns_of_times_with_one_name_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("ts_s,ts_s,isl,osl\n0,0,5,5\n1,100,5,5\n2,200,5,5")
    with pytest.raises(BadInputError, match="two columns are called `ts s`"):
        read_trace(tmp_path / "a.csv")
