import math

import numpy as np
import pytest
from helpers.made_up_runs import block, simulate_early_stopping
from hypothesis import given
from hypothesis import strategies as st
from quantstudy.analysis import accuracy
from quantstudy.analysis.intervals import paired_proportions, percentiles_over_blocks, proportion
from quantstudy.analysis.metrics import speed_metrics
from quantstudy.analysis.ratios import Comparison
from quantstudy.runs.records import Metric
from scipy import stats

A, B, VIA = ("a", "eager"), ("b", "eager"), ("via", "eager")


def coverage(interval_of, truth, trials=1000):
    generator = np.random.default_rng(1)
    return np.mean([low <= truth <= high for _, low, high in (interval_of(generator) for _ in range(trials))])


def drifting_group(generator, seconds, group=1, rounds=6):
    drift = np.cumsum(generator.normal(0, 0.1, rounds))
    return [
        block(*key, time * math.exp(drift[round] + generator.normal(0, 0.03)), round, group)
        for key, time in seconds.items()
        for round in range(rounds)
    ]


def metric(aggregation, numerators, denominators=None):
    denominators = np.ones(len(numerators)) if denominators is None else denominators
    return Metric(
        name="m",
        value=0,
        stderr=None,
        higher_is_better=True,
        aggregation=aggregation,
        numerators=numerators,
        denominators=denominators,
    )


def test_speed_metrics_have_vllms_definitions():
    figures = {name: interval.value for name, interval, _ in speed_metrics([block(*A, 1, 0), block(*A, 3, 1)])}
    assert figures["median_tpot_ms"] == pytest.approx((2000 - 400) / 10)
    assert figures["p90_e2el_ms"] == pytest.approx(2800)
    assert [figures[f"{kind}_throughput"] for kind in ("request", "output", "total_token")] == [0.5, 5.5, 20.5]


def test_a_paired_ratio_covers_the_truth_under_drift():
    def ratio(generator):
        return Comparison(drifting_group(generator, {A: 1, B: 1.5})).speedup(A, B).interval

    assert 0.93 <= coverage(ratio, 1.5) <= 0.97


def test_stopping_early_keeps_the_coverage():
    covered, rounds = simulate_early_stopping(noise=0.03, trials=1000)
    assert 0.93 <= covered <= 0.97
    assert 20 < rounds < 35


def test_restarts_allow_for_the_spread_between_starts():
    def ratio(generator):
        blocks = []
        for repeat in range(4):
            own = drifting_group(generator, {A: math.exp(generator.normal(0, 0.1)), B: 1.5}, group=repeat)
            blocks += [timed.model_copy(update={"repeat": repeat}) for timed in own]
        return Comparison(blocks).speedup(A, B).interval

    assert 0.93 <= coverage(ratio, 1.5) <= 0.97


def test_no_ratio_spans_two_machines():
    blocks = [block(*key, 1 + round, round, machine=key[0]) for key in (A, B) for round in range(6)]
    assert Comparison(blocks).speedup(A, B) is None


def test_a_change_in_accuracy_covers_the_truth():
    def change(generator):
        gained, lost, _ = generator.multinomial(300, [0.04, 0.07, 0.89])
        return paired_proportions(gained, lost, 300)

    assert 0.93 <= coverage(change, -0.03) <= 0.97


def test_a_chained_ratio_carries_both_variances():
    def ratio(generator):
        blocks = drifting_group(generator, {A: 1, VIA: 2}) + drifting_group(generator, {B: 3, VIA: 4}, group=2)
        found = Comparison(blocks).speedup(A, B)
        assert found.basis == "chained"
        return found.interval

    assert 0.93 <= coverage(ratio, 1.5) <= 0.97


def test_an_unpaired_ratio_allows_for_the_drift_of_its_reference():
    def ratio(last):
        times = [(B, 1, 1.0), (A, 2, 0.9), (B, 3, last)]
        blocks = [block(*key, time + round / 1000, round, group) for key, group, time in times for round in range(6)]
        return Comparison(blocks).speedup(A, B)

    assert ratio(1.0).basis == "unpaired"
    assert ratio(1.0).interval.low > 1 > ratio(1.2).interval.low


def test_samples_of_a_block_are_not_counted_as_independent():
    def mean(generator):
        blocks = [10 + generator.normal(0, 1) + generator.normal(0, 0.1, 20) for _ in range(6)]
        return percentiles_over_blocks(blocks, [50])[-1]

    assert 0.91 <= coverage(mean, 10, trials=300) <= 0.98


def test_a_change_in_perplexity_is_paired_by_document():
    def change(generator):
        words = generator.integers(20, 120, 100)
        theirs = -words * generator.normal(3, 0.5, 100)
        ours = theirs - words * generator.normal(0.01, 0.02, 100)
        reference = metric("perplexity", theirs, words)
        interval, _ = accuracy.difference(metric("perplexity", ours, words), reference)
        assert accuracy.score(reference).value == pytest.approx(math.exp(-theirs.sum() / words.sum()))
        return interval.map(lambda delta: delta / accuracy.score(reference).value)

    assert 0.93 <= coverage(change, math.exp(0.01) - 1) <= 0.97


def test_equal_scores_can_hide_flipped_answers():
    ours = metric("mean", [1, 1, 0, 0, 1])
    theirs = metric("mean", [0, 0, 1, 1, 1])
    assert accuracy.flips(ours, theirs) == (2, 2)
    assert accuracy.difference(ours, theirs)[0].value == 0


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 50))
def test_intervals_for_shares_are_never_empty(gained, lost, same):
    count = gained + lost + same
    value, low, high = paired_proportions(gained, lost, count)
    assert -1 <= low <= value <= high <= 1
    assert high > low
    wilson = stats.binomtest(gained, count).proportion_ci(method="wilson")
    assert proportion(gained, count)[1:] == pytest.approx(tuple(wilson), abs=1e-9)


def beside_a_neighbour(generator):
    """A is 1.5 times as fast as B. In three blocks of ten another program is busy, and slows the server."""
    blocks = []
    for round in range(60):
        for (scheme, mode), seconds in {A: 1, B: 1.5}.items():
            load = generator.uniform(0.2, 1) * (generator.random() < 0.3)
            seconds *= (1 + load) * np.exp(generator.normal(0, 0.02))
            blocks.append(block(scheme, mode, seconds, round, other_cpu_seconds=load * seconds))
    return blocks


def test_rounds_that_another_program_disturbed_do_not_blur_a_speedup():
    def interval(generator):
        return Comparison(beside_a_neighbour(generator)).speedup(A, B).interval

    assert 0.92 <= coverage(interval, 1.5, trials=300) <= 0.98
    _, low, high = interval(np.random.default_rng(0))
    assert high / low < 1.03


def test_a_variant_that_is_slow_by_itself_in_half_its_blocks_is_not_excused():
    blocks = [block(*key, 1 + (key == A and round % 2), round) for round in range(40) for key in (A, B)]
    assert Comparison(blocks).speedup(A, B).interval.value == pytest.approx(0.5**0.5)
