"""verdict.json: the verdict for programs. docs/results.md describes its keys."""

import json
import math
from typing import Any

from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import lightest
from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.verdict import Verdict, decide
from quantstudy.report.advice import Advice, advise, missed_conditions
from quantstudy.report.coverage import not_tested
from quantstudy.report.evidence import what_would_settle, worst_slice_of
from quantstudy.runs.records import VariantKey


def verdict_json(results: Results) -> str:
    verdict = decide(results, results.study.accuracy_budget)
    content = {
        "picks": [_pick(results, verdict, advice) for advice in advise(results, verdict)],
        "accuracy": verdict.grades,
        "closeness": {name: own.closeness for name, own in verdict.judgements.items() if own.closeness},
        "worst_slice": {name: worst[0] for name in results.scores if (worst := worst_slice_of(name, results))},
        "not_tested": not_tested(results),
        "budget": verdict.budget.model_dump(include={"recovery", "kl"}) if verdict.budget else None,
        "finished": results.is_finished,
    }
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _figures(results: Results, key: VariantKey) -> dict[str, float]:
    """Its speed at the lightest and the heaviest load, and its size."""
    loads = {"median_e2el_ms": lightest(results), "output_throughput": results.heaviest}
    figures = {metric: results.value(key, workload, metric) for metric, workload in loads.items() if workload}
    figures["weight_bytes"] = proof.weight_bytes if (proof := results.proof(key)) else math.nan
    return {name: value for name, value in figures.items() if not math.isnan(value)}


def _pick(results: Results, verdict: Verdict, advice: Advice) -> dict[str, Any]:
    pick = advice.pick
    best = pick.best
    entry: dict[str, Any] = {"goal": pick.contest.goal, "scheme": None, "mode": None, "accuracy": None}
    if best:
        entry |= best._asdict() | {"accuracy": verdict.grades[best.scheme]} | _figures(results, best)
        if replicas := pick.contest.replicas.get(best):
            entry |= {"replicas": replicas, "cost_per_hour": replicas * results.server_price(best) or None}
            entry["confirmed"] = (held := pick.contest.capacities[best].confirmation) and {
                "rate": held.rate,
                "requests": held.requests,
                "duration": held.seconds,
                "confirmed_attainment": _interval(held.attainment),
            }
        entry["against"] = pick.against and pick.against._asdict()
        entry["gain"] = _interval(pick.gain(best, pick.against))
        entry["ties"] = [key._asdict() for key in pick.ties]
    else:
        entry["missed"] = missed_conditions(verdict, pick)
    if pick.safest:
        entry["near_identical"] = pick.safest._asdict() | {"gain": _interval(pick.gain(pick.safest, pick.against))}
    if pick.hopeful:
        settle = what_would_settle(verdict.judgements[pick.hopeful.scheme], results)
        entry["open"] = pick.hopeful._asdict() | {"gain": _interval(pick.gain(pick.hopeful, best)), "settle": settle}
    return entry | {"headline": advice.headline, "details": advice.details}


def _interval(interval: Interval | None) -> dict[str, float | None] | None:
    if not interval:
        return None
    return {name: value if math.isfinite(value) else None for name, value in interval._asdict().items()}
