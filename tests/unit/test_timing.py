import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import made_up_runs
from helpers.scripted_server import Script, as_server, serve
from quantstudy.analysis.metrics import speed_metrics
from quantstudy.config.loader import check_study
from quantstudy.config.scope import Scope
from quantstudy.config.workloads import Slo, WorkloadEntry
from quantstudy.runs.records import VariantKey
from quantstudy.serving import server as live_server
from quantstudy.serving.server import Endpoint, ServerError
from quantstudy.speed.client import time_requests
from quantstudy.speed.traffic import Traffic
from quantstudy.speed.turns import BlockTimer, order_of_turns

KEY = VariantKey("a", "eager")
TRAFFIC = Traffic(
    Scope.model_construct(study=check_study({"model": "m"})), SimpleNamespace(shape=SimpleNamespace(vocabulary=1000))
)


def workload(**settings):
    return WorkloadEntry(name="w", **settings).sweep()[0]


def time_block(script, **settings):
    with serve(script) as endpoint:
        return BlockTimer(TRAFFIC, 1).time_block(as_server(endpoint), workload(**settings), round=0)


def test_tokens_come_from_the_servers_count_and_not_from_chunks():
    script = Script(first_seconds=0.1, next_seconds=0.01, tokens_per_chunk=5)
    block = time_block(script, input_tokens=7, output_tokens=21)
    # Only lower bounds: a busy machine can add time, but cannot take any away.
    assert min(block.ttft_ms) >= 100
    assert min(block.e2el_ms) >= 300
    assert block.output_tokens == 21
    sent = [(len(request["prompt"]), request["ignore_eos"], request["temperature"]) for request in script.requests]
    assert sent == [(7, True, 0)] * 2


def test_tpot_leaves_out_the_first_token():
    block = made_up_runs.block(*KEY, 1, 0, output_tokens=21, ttft_ms=[100, 250], e2el_ms=[300, 1250])
    assert block.tpot_ms == [10, 50]


def test_concurrency_is_reached_and_not_passed():
    script = Script(hold_until=150)
    assert len(time_block(script, concurrency=150, output_tokens=2).e2el_ms) == 300
    assert script.most_in_flight == 150


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("silent", "sent no tokens"),
        ("stops-early", r"counted \(128, 31\)"),
        ("dies", "engine died"),
        ("refuses", "HTTP 400: too long"),
        ("caches", "prefix cache served 128"),
    ],
)
def test_unequal_work_is_a_failure(fault, message):
    with pytest.raises(ServerError, match=message):
        time_block(Script(fault=fault))


def test_a_users_request_that_is_refused_or_cut_is_counted_and_fails_nothing():
    requests = [{"prompt": "one"}, {"prompt": "two", "response_format": {"type": "yaml"}}, {"prompt": "three"}]
    with serve(Script(fault="stops-early")) as endpoint:
        timings = time_requests(endpoint, requests, 8, 2)
    assert (timings.unserved, timings.cut_answers, timings.output_lengths) == ([1], 2, [7, 7])


@pytest.mark.parametrize(("fault", "prompt"), [("dies", "text"), ("stops-early", [1, 2, 3])])
def test_a_dead_engine_and_short_answers_to_made_up_tokens_are_still_failures(fault, prompt):
    with serve(Script(fault=fault)) as endpoint, pytest.raises(ServerError, match=r"engine died|counted \(3, 7\)"):
        time_requests(endpoint, [{"prompt": prompt}], 8, 1)


def test_counters_are_summed_over_their_labels(monkeypatch):
    page = """# TYPE vllm:hits_total counter
vllm:hits_total{engine="0",model_name="a} b"} 2.0
vllm:hits_created{engine="0"} 1.7e+09
vllm:hits_total{engine="1",model_name="a} b"} 1e+03
vllm:hits_total_bytes 7.0
vllm:misses_total 5.0
"""
    monkeypatch.setattr(Endpoint, "call", lambda self, route, timeout: page)
    endpoint = Endpoint(0, "unused", "unused")
    assert endpoint.counters("misses", "hits") == [5, 1002]
    with pytest.raises(ServerError, match="lacks one of the counters hits, other"):
        endpoint.counters("hits", "other")


def test_calls_never_go_through_a_proxy(monkeypatch):
    with serve(Script()) as endpoint, serve(Script(fault="caches")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert endpoint.counters("prefix_cache_hits") == [0]


def test_a_call_that_fails_says_how():
    with serve(Script(first_seconds=0.3)) as endpoint:
        with pytest.raises(ServerError, match="/nowhere answered HTTP 404"):
            endpoint.call("/nowhere")
        with pytest.raises(ServerError, match="/v1/completions did not answer: ReadTimeout"):
            endpoint.complete(timeout=0.05, prompt=[1], max_tokens=1)


def test_prompts_repeat_between_variants_and_not_between_rounds():
    assert TRAFFIC.requests(workload(), 3) == TRAFFIC.requests(workload(), 3) != TRAFFIC.requests(workload(), 4)


def test_every_server_takes_every_place_equally_often():
    places = Counter(place for round in range(8) for place in enumerate(order_of_turns("abcd", round)))
    assert (len(places), set(places.values())) == (16, {2})


def test_lists_sweep_over_their_product():
    swept = WorkloadEntry(name="w", input_tokens="64, 128", concurrency=[1, 4]).sweep()
    assert [(workload.name, workload.requests) for workload in swept] == [
        ("w-in64-c1", 2),
        ("w-in64-c4", 8),
        ("w-in128-c1", 2),
        ("w-in128-c4", 8),
    ]


def test_arrivals_are_poisson_at_the_rate():
    gaps = np.diff(TRAFFIC.arrivals(workload(rate=50, requests=5000), 0))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.05)


def test_a_request_that_had_to_wait_is_timed_from_when_it_was_due():
    with serve(Script(first_seconds=0.1)) as endpoint:
        timings = time_requests(endpoint, [[1]] * 3, 2, concurrency=1, due=[0, 0, 0])
    assert timings.ttft_ms[2] >= 300


def test_goodput_counts_the_requests_within_the_slo():
    blocks = [made_up_runs.block(*KEY, seconds, round) for round, seconds in enumerate([1, 1, 1, 5])]
    figures = {name: interval.value for name, interval, _ in speed_metrics(blocks, Slo(ttft_ms=500))}
    assert (figures["slo_attainment"], figures["request_goodput"]) == (0.75, 3 / 8)


def test_in_a_probe_a_failed_request_is_a_miss_and_no_error():
    with serve(Script(fault="dies")) as endpoint:
        timings = time_requests(endpoint, [[1]] * 3, 2, 3, due=[0.01, 0.02, 0.03], may_fail=True)
    assert (timings.unserved, timings.ttft_ms) == ([0, 1, 2], [])


def test_an_open_load_is_not_capped_by_the_client():
    script = Script(hold_until=300)
    time_block(script, rate=3000, requests=300, input_tokens=4, output_tokens=2)
    assert script.most_in_flight == 300


def test_a_busy_server_that_makes_no_token_has_stalled_once_it_is_far_behind_its_pace(tmp_path, monkeypatch):
    monkeypatch.setattr(live_server, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(live_server, "_IDLE_CORES", 0)
    monkeypatch.setattr(live_server, "log_stacks", lambda pid: None)
    owing = SimpleNamespace(call=lambda *_, **__: "1", counters=lambda *_, **__: [7])
    with subprocess.Popen(["sleep", "30"], start_new_session=True) as server:
        with live_server.watching(as_server(owing, server.pid, tmp_path / "log")):
            time.sleep(0.7)  # with no pace to go by, it may be reading a long prompt
        with (
            pytest.raises(ServerError, match="and was busy"),
            live_server.watching(as_server(owing, server.pid, tmp_path / "log"), 0.01),
        ):
            server.wait()


def test_a_busy_server_that_has_no_pace_yet_is_not_waited_for_without_end(tmp_path, monkeypatch):
    for name, value in {"LOOK_SECONDS": 0.05, "_IDLE_CORES": 0, "_LOOKS_WITHOUT_A_PACE": 4, "log_stacks": id}.items():
        monkeypatch.setattr(live_server, name, value)
    owing = SimpleNamespace(call=lambda *_, **__: "1", counters=lambda *_, **__: [7])
    with (
        subprocess.Popen(["sleep", "30"], start_new_session=True) as server,
        pytest.raises(ServerError, match="and was busy"),
        live_server.watching(as_server(owing, server.pid, tmp_path / "log")),
    ):
        server.wait()
