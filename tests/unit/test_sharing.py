"""What leaves a run: exported schemes and published reports."""

import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from helpers import studies
from helpers.made_up_runs import timed_run, wobble
from quantstudy.analysis.frames import Results
from quantstudy.api import open_run
from quantstudy.config.loader import read_study
from quantstudy.config.named_files import READY_FILES, NamedFile, named_files
from quantstudy.config.tasks import Budget
from quantstudy.errors import BadInputError
from quantstudy.paths import READY_STUDIES, REPORTS
from quantstudy.publishing import publish
from quantstudy.publishing.export import export_scheme
from quantstudy.publishing.publish import without_paths
from quantstudy.report import render
from quantstudy.report.page import page_of, write_page
from quantstudy.report.summary import csv_files, write_data_files
from quantstudy.runs.folder import Run

PUBLISHED = sorted(path.parent for path in REPORTS.glob("*/run.json"))


def chart_descriptions(folder):
    return set(re.findall(r'<img [^>]*alt="([^"]*)"', (folder / "report.html").read_text()))


@pytest.fixture
def results(tmp_path):
    schemes = ["int4wo", "awq", "w8a8"]
    folder = tmp_path / "my models"
    return Results(timed_run(folder, lambda name, _, round: wobble(name, round), None, {}, ["w8a8"], schemes=schemes))


def test_a_scheme_made_on_the_fly_exports_its_config_and_names_the_plugin(results, tmp_path):
    said = export_scheme(results, "int4wo", tmp_path / "out", "eager")
    script = (tmp_path / "out/serve.sh").read_text()
    assert "quantstudy for its plugin" in said
    assert all(words in script for words in ["--quantization torchao", "PrototypeInt4", "--enforce-eager"])
    assert not re.search("prefix-caching|max-num-seqs|max-model-len|WorkerExtension", script)


@pytest.mark.parametrize(
    ("scheme", "folder", "message"),
    [
        ("awk", "out", "Did you mean `awq`"),
        ("w8a8", "out", "was not measured"),
        ("awq", "out", "not in this machine's cache"),
        ("int4wo", "my models", "is not empty"),
    ],
)
def test_an_export_that_cannot_work_writes_nothing(results, tmp_path, scheme, folder, message):
    with pytest.raises(BadInputError, match=message):
        export_scheme(results, scheme, tmp_path / folder)
    assert [path.name for path in tmp_path.iterdir()] == ["my models"]


def test_a_published_run_keeps_its_figures_and_no_path(results, tmp_path):
    finished = studies.quantstudy("publish", results.run.folder, "--name", "a b", cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    files = [path for path in (tmp_path / "reports").rglob("*") if path.is_file()]
    assert [path.name for path in files if re.search(rf"my models|{tmp_path.parent}|/a/b/", path.read_text())] == []
    pd.testing.assert_frame_equal(Results(tmp_path / "reports/a b").figures, results.figures)
    assert 'href="a%20b/report.html"' in (tmp_path / "reports/index.html").read_text()
    assert "| awq | eager |" in (tmp_path / "reports/a b/summary.md").read_text()


def test_only_the_ready_studies_files_count_as_the_projects():
    ready = [read_study(path) for path in READY_STUDIES.glob("*.yaml")]
    shipped = {file.name for study in ready for file in named_files(study) if (studies.ROOT / file.name).exists()}
    assert shipped == set(READY_FILES)
    names = [str(READY_STUDIES / "tasks"), "params/tasks", "params/mine", "/home/me/params/tasks"]
    places = [NamedFile("tasks", name, None).place_in_project for name in names]
    assert places == ["params/tasks", "params/tasks", None, None]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def reports(results, tmp_path, monkeypatch):
    """A folder in which the run is published. Its page is not rendered, which the test above does."""

    def render(run):
        for folder in ("logs", "notebooks"):
            (run.folder / folder).mkdir()
        run.report.write_text("page")

    monkeypatch.setattr(publish, "render_report", render)
    publish.publish_run(results, tmp_path / "reports", "mine")
    return tmp_path / "reports"


def another_run(folder, **parameters):
    return Results(timed_run(folder, lambda name, _, round: wobble(name, round), None, {}, [], **parameters))


def test_publishing_says_which_of_the_users_text_is_public(tmp_path):
    (tmp_path / "clients.txt").write_text("Some text.")
    own = {"tasks": [str(tmp_path / "clients.txt")], "chat_template_kwargs": {"persona": "Acme's helper"}}
    said = "\n".join(publish.own_text_in(Results(timed_run(tmp_path, lambda *_: 1, failed=["awq"], **own))))
    assert all(words in said for words in ["clients", "Acme's helper", "OSError: no"])


def test_a_report_replaces_only_a_page_that_it_wrote(results, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    before = files_in(tmp_path)
    for output in (tmp_path / "notes.md", results.run.folder / "run.json"):
        refused = studies.quantstudy("report", results.run.folder, "--output", output)
        assert (refused.returncode, "not a page that quantstudy wrote" in refused.stderr) == (2, True)
    assert files_in(tmp_path) == before
    shutil.copy(PUBLISHED[0] / "report.html", tmp_path / "page.html")
    for text in ("one", "two"):
        write_page(tmp_path / "page.html", page_of([], text), "")
    assert "<title>two" in (tmp_path / "page.html").read_text()


def test_publishing_again_keeps_the_users_files(results, reports):
    (reports / "mine/notes.md").write_text("mine")
    (reports / "mine/records/notes.json").write_text("mine")
    before = files_in(reports)
    publish.publish_run(results, reports, "mine")
    assert files_in(reports) == before


def test_the_page_of_a_run_that_was_published_again_is_made_from_its_new_records(
    results, reports, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    before = Results(render._working_copy(Run(reports / "mine"))).study.accuracy_budget
    plan = results.plan
    study = plan.study.model_copy(update={"accuracy_budget": Budget(recovery=100)})
    changed = Run.create(plan.folder, plan.model_copy(update={"study": study}), results.run.manifest.created)
    publish.publish_run(Results(changed), reports, "mine")
    after = Results(render._working_copy(Run(reports / "mine"))).study.accuracy_budget
    assert (before.recovery, after.recovery) == (99, 100)


def test_publishing_never_replaces_another_study(reports, tmp_path):
    before = files_in(reports)
    with pytest.raises(BadInputError, match="holds another study"):
        publish.publish_run(another_run(tmp_path / "other"), reports, "mine")
    assert files_in(reports) == before


@pytest.mark.parametrize(
    ("in_the_way", "message"),
    [
        ("site", "Choose another --to"),
        ("site/index.html", "not a page that quantstudy"),
        ("site/mine/x", "not a published run"),
    ],
)
def test_a_wrong_destination_gets_a_message_and_stays_as_it_is(results, tmp_path, in_the_way, message):
    (tmp_path / in_the_way).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / in_the_way).write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(BadInputError, match=message):
        publish.publish_run(results, tmp_path / "site", "mine")
    assert files_in(tmp_path) == before


def test_a_published_run_opens_by_name_and_is_not_written_to(reports, monkeypatch):
    monkeypatch.chdir(reports.parent)
    (reports / "mine/results.csv").write_text("as published")
    write_data_files(open_run("mine"))
    assert (reports / "mine/results.csv").read_text() == "as published"
    with pytest.raises(BadInputError, match="Did you mean `mine`"):
        open_run("mien")


def test_the_frames_have_the_columns_of_the_csv_files(results):
    headers = {name: text.partition("\n")[0].split(",") for name, text in csv_files(results).items()}
    assert headers == {"results.csv": list(results.figures), "variants.csv": list(results.variants)}


def test_the_export_of_a_scheme_outside_the_budget_says_what_it_loses(tmp_path):
    run = timed_run(tmp_path, lambda name, _, round: wobble(name, round), losses={"int4wo": 0.2}, schemes=["int4wo"])
    said = export_scheme(Results(run), "int4wo", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert said.startswith("Warning about int4wo. Outside budget: it keeps 81.3% (80.1 to 82.4)")
    assert all(
        words in card
        for words in ["**Warning about int4wo. Outside budget", "| int4wo | eager |", "quantstudy-recipe.json"]
    )


def rebuilt_and_stored(folder, scratch):
    (scratch / "results.csv").write_text(csv_files(Results(folder))["results.csv"])
    return studies.read_results(scratch), studies.read_results(folder)


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_a_published_run_still_gives_its_published_figures(folder, tmp_path):
    """Some are runs stored by earlier releases."""
    rebuilt, published = rebuilt_and_stored(folder, tmp_path)
    assert published
    assert [key for key in published if rebuilt[key] != pytest.approx(published[key], nan_ok=True)] == []


def test_a_run_of_the_first_release_gives_the_scores_and_the_speedups_that_it_gave_then(tmp_path):
    """That release rescaled its times for drift, and its intervals did not allow for another start."""
    folder = studies.FIRST_RELEASE / "catalogue"
    rebuilt, stored = rebuilt_and_stored(folder, tmp_path)
    workloads = {workload.name for workload in Results(folder).workloads}
    scores = [key for key in stored if key[2] not in workloads]
    speedups = [key for key in stored if key[3].endswith("speedup")]
    assert set(stored) <= set(rebuilt)
    assert min(len(scores), len(speedups)) > 50
    assert [key for key in scores if rebuilt[key] != pytest.approx(stored[key], nan_ok=True)] == []
    for key in speedups:
        assert rebuilt[key][0] == pytest.approx(stored[key][0])
        assert rebuilt[key][1] <= 1.01 * stored[key][1]  # that allowance also adds degrees of freedom
        assert rebuilt[key][2] >= stored[key][2] / 1.01


def test_each_finding_in_the_readme_is_a_figure_of_the_study_that_it_links():
    section = (studies.ROOT / "README.md").read_text().partition("## Findings")[2].partition("\n## ")[0]
    findings = section.split("\n- ")[1:]
    assert findings
    for finding in findings:
        linked = re.findall(r"reports/([\w.-]+)/", finding)
        published = [interval for name in linked for interval in studies.read_results(REPORTS / name).values()]
        stated = re.findall(r"([\d.]+)[×%]?\s+\(([\d.]+)\s+to\s+([\d.]+)\)", finding)
        assert stated, finding
        for figure in stated:
            decimals = len(figure[0].partition(".")[2])
            assert figure in {tuple(f"{part:.{decimals}f}" for part in interval) for interval in published}


def test_a_report_is_rendered_where_torch_cannot_be_imported(tmp_path, monkeypatch):
    for name in ("torch", "vllm", "transformers", "lm_eval"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode
    run = shutil.copytree(PUBLISHED[-1], tmp_path / "run", ignore=shutil.ignore_patterns("report.html"))
    assert studies.quantstudy("report", run).returncode == 0
    published, rendered = chart_descriptions(PUBLISHED[-1]), chart_descriptions(run)
    assert any("speedup over" in description for description in rendered)
    assert {text.partition(". ")[0] for text in published} <= {text.partition(". ")[0] for text in rendered}  # findings


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("/home/a b/clients/acme/r.yaml", "r.yaml"),
        ("clients/acme/quiz.csv", "quiz.csv"),
        ("/opt/x/a.so:/opt/y/b.so", "a.so:b.so"),
        ("org/model at https://huggingface.co/org/model in tokens/s", None),
    ],
)
def test_of_a_path_only_its_last_part_is_published(text, published):
    assert without_paths(text, ["/home/a b", "clients/acme"]) == (published or text)
