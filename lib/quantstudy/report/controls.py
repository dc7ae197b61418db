"""This module shows the verdict in JupyterLab, with controls for the accuracy budget and the SLO."""

from typing import Any

from quantstudy.analysis.capacity import BOUNDED
from quantstudy.analysis.decision import decide
from quantstudy.analysis.frames import Results
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.errors import ExplainedError
from quantstudy.report.sections import verdict


def verdict_controls(results: Results) -> Any:
    """Returns boxes for the budget and the SLO, over a verdict that follows them. 0 means no limit."""
    try:
        import ipywidgets
    except ImportError:
        raise ExplainedError("The controls need ipywidgets. Install quantstudy with its extra, `[lab]`.") from None
    budget = results.study.accuracy_budget
    slo = next((workload.slo for workload in results.workloads if workload.slo), None)
    fields = [
        ("Least recovery (%)", budget and budget.recovery, 100, 0.5),
        ("Most KL", budget and budget.kl, 100, 0.01),
        ("Most TTFT (ms)", slo and slo.ttft_ms, 1e7, 50),
        ("Most TPOT (ms)", slo and slo.tpot_ms, 1e7, 5),
    ]
    look = {"style": {"description_width": "10.5em"}, "layout": {"width": "17em"}}
    boxes = [
        ipywidgets.BoundedFloatText(value or 0, min=0, max=most, step=step, description=label, **look)
        for label, value, most, step in fields
    ]
    shown = ipywidgets.HTML()

    def update(_: object = None) -> None:
        recovery, kl, ttft_ms, tpot_ms = (box.value or None for box in boxes)
        limits = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms} | ({"percentile": slo.percentile} if slo else {})
        decision = decide(
            results,
            Budget.model_construct(recovery=recovery, kl=kl) if recovery or kl else None,  # so that 1 is 1%
            Slo.model_validate(limits) if ttft_ms or tpot_ms else slo and BOUNDED,
        )
        shown.value = verdict(results, decision).data

    for box in boxes:
        box.observe(update, "value")
    update()
    rows = [ipywidgets.HBox(pair, layout={"flex_flow": "row wrap"}) for pair in (boxes[:2], boxes[2:])]
    return ipywidgets.VBox([*rows, shown])
