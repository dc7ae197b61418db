import contextlib
import io
from types import SimpleNamespace

import pytest
from helpers.configs import LLAMA_8B, SMOL_135M, cpu, plan_for, write_config
from quantstudy.notebooks import progress
from quantstudy.notebooks.progress import LiveTerminal, Progress, Relay
from quantstudy.planning.work import forecast_seconds, step_seconds

LINE = "[00:10 #--------- about 3 min left] group 1 of 2: timing"


@pytest.fixture
def shown_at(monkeypatch):
    """Gives the line that a study, with a forecast of 10 minutes for two equal groups, shows so many seconds in."""
    steps = {group: {"starting": 100.0, "timing": 200.0} for group in (1, 2)}
    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        study = Progress(None, steps, 600)

    def shown(seconds, group, step):
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 1 + seconds))
        if group == 2:
            study.end_group(1)
        study.show(group, step, step)
        return output.getvalue().splitlines()[-1]

    return shown


def test_a_study_on_time_counts_its_forecast_down(shown_at):
    assert shown_at(0, 1, "starting") == "[00:00 ---------- about 10 min left] group 1 of 2: starting"
    assert "about 9 min left" in shown_at(60, 1, "starting")
    assert shown_at(300, 2, "starting") == "[05:00 #####----- about 5 min left] group 2 of 2: starting"


@pytest.mark.parametrize(("first_half", "left"), [(3000, "42 min"), (60, "100 s")])
def test_the_time_left_follows_the_pace_so_far(shown_at, first_half, left):
    shown_at(0, 1, "starting")
    assert f"about {left} left" in shown_at(first_half, 2, "starting")


def test_an_overdue_step_is_not_about_to_end(shown_at):
    shown_at(0, 1, "starting")
    assert "about 15 min left" in shown_at(3600, 1, "starting")


def test_the_forecast_grows_with_the_time_limits_and_with_a_model_to_calibrate(tmp_path):
    def plan(config, machine, **limits):
        model = write_config(tmp_path / str(config["hidden_size"]), config)
        return plan_for(model, machine, schemes=["awq"], modes="eager", **limits)

    def quantizing(plan):
        return sum(steps["quantizing"] for steps in step_seconds(plan).values())

    small = plan(SMOL_135M, cpu())
    assert forecast_seconds(plan(SMOL_135M, cpu(), accuracy_seconds=6000)) > 2 * forecast_seconds(small)
    assert quantizing(plan(LLAMA_8B, cpu(256))) > 20 * quantizing(small)


@pytest.mark.parametrize("machine", [cpu(256), "H100"])
@pytest.mark.parametrize(
    ("step", "work"),
    [
        ("timing", lambda size: {"workloads": [{"name": "chat", "output_tokens": size}]}),
        ("timing", lambda size: {"rounds": size}),
        ("scoring", lambda size: {"tasks": ["builtin_chat", {"name": "builtin_last_word", "limit": size}]}),
    ],
)
def test_the_forecast_counts_the_work_that_no_time_limit_cuts_short(tmp_path, machine, step, work):
    model = write_config(tmp_path, LLAMA_8B)

    def seconds(size):
        plan = plan_for(model, machine, schemes=["int8wo"], modes="compiled", accuracy_seconds=1, **work(size))
        return sum(steps[step] for steps in step_seconds(plan).values())

    assert seconds(800) > 3 * seconds(200)


def test_a_terminal_gets_one_bar_that_other_lines_replace():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with LiveTerminal(terminal) as live:
        live.write(f"{LINE}\nA first report")
        live.write(f" is ready\n{LINE}\n")
    assert terminal.getvalue().split("\r\x1b[K") == ["", LINE, "A first report is ready\n", LINE, ""]


@pytest.mark.parametrize("is_lab", [False, True])
def test_a_log_is_relayed_once_as_lines_or_as_jupyterlabs_one_bar(tmp_path, monkeypatch, capsys, is_lab):
    bars = []
    monkeypatch.setattr(progress, "display", lambda *_, **__: SimpleNamespace(update=lambda bar: bars.append(bar.data)))
    monkeypatch.setattr(progress.os, "environ", {"JPY_SESSION_NAME": "study.ipynb"} if is_lab else {})
    relay = Relay(tmp_path / "log")
    for text in (f"{LINE}\nDo", f"{LINE}\nDone\n"):
        (tmp_path / "log").write_text(text)
        relay.show_news()
    assert (bars, capsys.readouterr().out) == (([LINE], "Done\n") if is_lab else ([], f"{LINE}\nDone\n"))
