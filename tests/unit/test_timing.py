import os
from collections import Counter

import pytest
from helpers.scripted_server import Script, serve
from quantstudy.analysis.speed import tpot_ms
from quantstudy.runs.records import VariantKey
from quantstudy.serving.endpoint import ServerError
from quantstudy.speed.prompts import draw_prompts
from quantstudy.speed.turns import Contestant, Timer, rotate
from quantstudy.study.parameters import Workload


def time_block(script, **workload):
    with serve(script) as endpoint:
        return Timer(1000, 0, 1).time_block(
            Contestant(VariantKey("a", "eager"), endpoint, os.getpid(), []), Workload(name="w", **workload), round=0
        )


def test_tokens_come_from_the_servers_count_and_not_from_chunks():
    script = Script(first_seconds=0.1, next_seconds=0.01, tokens_per_chunk=5)
    block = time_block(script, input_tokens=7, output_tokens=21)
    # Only lower bounds: a busy machine can add time, but cannot take any away.
    assert min(block.ttft_ms) >= 100
    assert min(block.e2el_ms) >= 300
    assert list(tpot_ms(block)) == [
        (last - first) / 20 for first, last in zip(block.ttft_ms, block.e2el_ms, strict=True)
    ]
    assert [(len(each["prompt"]), each["ignore_eos"], each["temperature"]) for each in script.requests] == [
        (7, True, 0)
    ] * 2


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
        ("caches", "prefix cache served 64"),
    ],
)
def test_unequal_work_is_a_failure(fault, message):
    with pytest.raises(ServerError, match=message):
        time_block(Script(fault=fault))


def test_prompts_repeat_between_variants_and_not_between_rounds():
    workload = Workload(name="w")
    assert (
        draw_prompts(workload, 1000, 0, 3) == draw_prompts(workload, 1000, 0, 3) != draw_prompts(workload, 1000, 0, 4)
    )


def test_every_player_takes_every_place_equally_often():
    places = Counter((index % 4, player) for index, (_, player) in enumerate(rotate("abcd", rounds=8)))
    assert (len(places), set(places.values())) == (16, {2})
