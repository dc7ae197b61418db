"""Nothing of the user's leaves a run unless they ask for it, whichever role their file has."""

import stat
import tempfile
from pathlib import Path

import pytest
from helpers import configs, logs, studies
from helpers.made_up_answers import own_score
from helpers.made_up_runs import FAILURE, ROUNDS, block, outcome, scores, store_group, store_scores, wobble
from hypothesis import example, given, settings
from hypothesis import strategies as st
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import find_study_file, read_study
from quantstudy.data.log import log_of
from quantstudy.data.traces import trace_of
from quantstudy.errors import BadInputError
from quantstudy.notebooks.parameters import study_from, study_overrides
from quantstudy.planning.study_file import keep_study_file
from quantstudy.publishing import publish
from quantstudy.publishing.export import export_scheme
from quantstudy.report import sections
from quantstudy.report.sections import worst_requests
from quantstudy.report.summary import write_data_files
from quantstudy.reproducing import study_that_repeats
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Quantized, Texts
from quantstudy.stages import start
from quantstudy.stages.quantize import store_quantized

REQUEST, ITEM, NAME = "Zq7request", "Zq7item", "Zq7name"  # in a log's text, in other files' text, and in names
ROLES = ["trace", "log as trace", "prompts", "log as prompts", "calibration", "log as calibration", "quiz", "template"]
WORDS = " ".join(f"word{number}" for number in range(200))


@pytest.fixture(autouse=True)
def _page_without_charts(monkeypatch):
    """The parts of the page that hold text. tests/real searches a whole one."""

    def render(run):
        results = Results(run)
        write_data_files(results)
        parts = [sections.verdict(results), sections.provenance(results), worst_requests(results)]
        run.report.write_text("".join(part.data for part in parts if part) + str(sections.cautions(results)))
        for folder in ("logs", "notebooks"):
            (run.folder / folder).mkdir()

    monkeypatch.setattr(publish, "render_report", render)
    monkeypatch.setattr(publish, "write_index", lambda reports: None)
    monkeypatch.setattr(start, "fetch", lambda *_, **__: None)


def write_log(path, mark, route):
    rows = logs.requests(40, russian=0.3, mark=f"{mark} ")
    usage = {"prompt_tokens": 30, "completion_tokens": 9}
    for number, row in enumerate(rows):
        row |= {"timestamp": 1.8e9 + number / 2, "usage": usage, "metadata": {"route": f"/{route}/{number % 2}"}}
    return str(logs.write(path, rows))


def with_roles(folder, roles):
    """The keys of a study whose private files have these roles."""
    log = write_log(folder / f"{NAME}-log.jsonl", REQUEST, NAME)
    other = write_log(folder / f"{NAME}-other.jsonl", f"{REQUEST} again", NAME)
    files = {"text.txt": f"{ITEM} {WORDS}", "quiz.csv": f"question,answer\n{ITEM}?,yes\n", "chat.jinja": ITEM}
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "text.txt").rename(folder / f"{NAME}.txt")
    keys = {"log": log, "slice_by": "metadata.route", "workloads": [{"name": "latency"}], "tasks": ["log"]}
    for number, role in enumerate(roles):
        file = log if role.startswith("log as") else other
        if role.endswith(("trace", "prompts")):
            keys["workloads"].append({"name": f"load{number}", role.split()[-1]: file})
        elif role.endswith("calibration"):
            keys["calibration"] = {"source": log if file == log else str(folder / f"{NAME}.txt"), "length": 4}
        elif role == "quiz":
            keys["tasks"].append(str(folder / "quiz.csv"))
        else:
            keys["engine_args"] = {"chat_template": str(folder / "chat.jinja")}
    return keys


def study(folder, keys, scored):
    """Opens the run as a study does, and stores made-up records, whose texts and errors repeat the user's."""
    if not (folder / "model").exists():
        configs.write_config(folder / "model", configs.SMOL_135M)
        (folder / "model/tokenizer_config.json").write_text('{"chat_template": "any"}')
    usual = {"name": "run", "output_dir": str(folder), "schemes": ["int4wo", "int8wo", "awq"], "modes": "eager"}
    run, plan = start.start_run(configs.plan_for(str(folder / "model"), **usual | keys, rounds=ROUNDS))
    for group in plan.groups:
        blocks = [
            block(*key, wobble(key.scheme, round), round, group.number, name)
            for name in group.timed
            for key in group.variants
            for round in range(ROUNDS)
        ]
        store_group(run, group, [outcome(*key) for key in group.variants], blocks)
    failure = FAILURE.model_copy(update={"stage": "quantizing", "error": f"ValueError: cannot read '{ITEM}'"})
    if "calibration" in keys:
        store_quantized(run, Quantized(scheme="awq", failure=failure))
    requests = log_of(plan).request_set
    for name in scored:
        task = own_score(requests, [0.2 * (name != "baseline")] * 30)
        store_scores(run, scores(name, 0).model_copy(update={"tasks": [task]}))
        texts = {
            item.name: {"request": item.prompt.text, "answer": name, "reference_answer": ""} for item in requests.items
        }
        run.add(Texts(scheme=name, task="log", items=texts))
    return Results(Run(run.folder))


def marks_in(folder):
    names = " ".join(str(path.relative_to(folder)) for path in folder.rglob("*"))
    return {mark for mark in (REQUEST, ITEM, NAME) if mark in names or studies.files_holding(mark, folder)}


@settings(max_examples=8)
@example(ROLES, False, False, False)
@example(ROLES, True, False, False)
@example(ROLES[1:4:2] + ROLES[5:], True, True, False)
@example(["log as trace"], False, False, True)
@given(st.lists(st.sampled_from(ROLES), unique=True), st.booleans(), st.booleans(), st.booleans())
def test_no_shared_file_holds_a_private_mark(roles, with_inputs, with_names, changes_log):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        keys = with_roles(folder, roles)
        results = study(folder, keys, ["baseline", "int4wo", "int8wo"])
        assert stat.S_IMODE(results.run.folder.stat().st_mode) == 0o700
        if changes_log:  # to a public sample, on which one scheme has no score
            keys |= {"log": write_log(folder / "sample.jsonl", "public", "api"), "public_log": True}
            results = study(folder, keys, ["baseline", "int4wo"])
        publish.publish_run(results, folder / "reports", None, with_inputs, with_names)
        export_scheme(results, "int4wo", folder / "export")
        asked_for = {ITEM, NAME} if with_inputs else {NAME} if with_names else set()
        assert marks_in(folder / "reports") <= asked_for
        assert marks_in(folder / "export") == set()
        assert bool(studies.files_holding("public ", folder / "reports/run/records/texts")) == changes_log


def test_slices_are_numbered_unless_their_names_are_asked_for(tmp_path):
    results = study(tmp_path, with_roles(tmp_path, []), ["baseline", "int4wo"])
    numbered, named = (
        Results(publish.publish_run(results, tmp_path / "reports", str(asks), with_names=asks).parent)
        for asks in (False, True)
    )
    assert set(numbered.items["slice"]) == {"slice 1", "slice 2"}
    assert set(named.items["slice"]) == {f"/{NAME}/0", f"/{NAME}/1"}
    assert numbered.figures["value"].equals(results.figures["value"])


def test_a_run_keeps_of_a_trace_only_what_times_the_same(tmp_path):
    keys = with_roles(tmp_path, ["log as trace"])
    keys["workloads"][1]["time_column"] = "timestamp"
    results = study(tmp_path, keys, [])
    keep_study_file(results.run)
    kept = read_study(find_study_file(str(results.run.folder))).workloads[1]
    assert Path(kept.trace).is_relative_to(results.run.folder)
    assert trace_of(kept).items == trace_of(results.study.workloads[1]).items
    assert marks_in(results.run.folder / "inputs") == set()


def test_reproducing_asks_for_the_files_that_were_left_out(tmp_path):
    keys = with_roles(tmp_path, ["quiz"])
    published = Results(publish.publish_run(study(tmp_path, keys, ["baseline"]), tmp_path / "reports").parent)
    with pytest.raises(BadInputError, match=r"--file your-requests-1.jsonl=PATH --file your-text-2.csv=PATH"):
        study_that_repeats(published)
    again = study_that_repeats(published, [f"your-text-2.csv={tmp_path / 'quiz.csv'}"], log=keys["log"])
    assert [(task.name, task.file) for task in again.tasks if task.file] == [("quiz", str(tmp_path / "quiz.csv"))]


@pytest.mark.parametrize("read", [study_from, lambda namespace: study_overrides(namespace, [])])
@pytest.mark.parametrize(
    "line",
    [
        'env = {"MY_TOKEN": "hunter2-hunter2"}',
        'env = "{MY_TOKEN: hunter2-hunter2}"',
        'schemes = [{"scheme": "awq", "engine_args": {"hf_token": "hunter2-hunter2"}}]',
        'serve = "vllm serve any --api-key hunter2-hunter2"',
    ],
)
def test_a_secret_that_papermill_has_saved_is_refused_with_the_remedy(line, read, monkeypatch):
    def run(cell):
        namespace = {"In": ["# Parameters of the study", f'# Parameters\nmodel = "any"\n{cell}']}
        exec(namespace["In"][1], namespace)
        return read(namespace)

    with pytest.raises(BadInputError, match=r"write `\$\{\w+\}` in place of the value") as refusal:
        run(line)
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("FROM_SHELL", "hunter2-hunter2")
    assert run('env = {"MY_TOKEN": "${FROM_SHELL}"}')
