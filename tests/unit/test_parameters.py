import ast
import json
import textwrap

import jsonschema
import nbformat
import pytest
import yaml
from helpers.configs import SMOL_135M, cpu, plan_for, write_config
from helpers.studies import ROOT
from quantstudy.config.fields import read_yaml
from quantstudy.config.loader import check_study, read_study, read_values
from quantstudy.config.study import Study, study_schema
from quantstudy.errors import BadInputError
from quantstudy.notebooks.parameters import is_on
from quantstudy.notebooks.study_command import parameters_of
from quantstudy.paths import READY_STUDIES, SCHEMA
from quantstudy.planning.entries import check_inputs
from quantstudy.planning.planner import make_plan
from quantstudy.planning.study_file import values_of
from quantstudy.runs.plan import Plan

CLEAN = "model: m\nschemes: [int8wo, bnb-nf4]\nmodes: [eager]\nlimit: 200\ntrust_remote_code: false\n"


def read(tmp_path, content):
    path = tmp_path / "study.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_study(path)


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf---\r\nmodel: m\r\nschemes: INT8WO, BNB_NF4\r\nmodes: Eager\r\nlimit: '200'\r\n",
        CLEAN.encode("utf-16"),
        "Model: ' m '\nschemes: '[int8wo, bnb-nf4]'\nmodes: eager\nlimit: 2e2\ntrust-remote-code: off\n",
    ],
)
def test_a_file_as_typed_is_the_clean_study(tmp_path, typed):
    assert read(tmp_path, typed).model_dump() == read(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: m\nshemes: [awq]", r"study.yaml, line 2: unknown key `shemes`. Did you mean `schemes`\?"),
        ("model: m\nworkloads:\n- name: a\n  concurency: 2", r"line 4: .*`concurency`. Did you mean `concurrency`"),
        ("model: m\nlimit: 1\nlimit: 2", "line 3: .*duplicate key"),
        ("model: m\nlimit: 1\nLimit: 2", "line 3: duplicate key `Limit`"),
        ("model: m\nmodes: [eager, fast]", "line 2: .*'eager', 'graphs' or 'compiled', not `fast`"),
        ("model: m\nlimit: true", "must be a number"),
        ("model: m\nlimit: 0", "greater than or equal to 1"),
        ("model: m\nname: ../outside", "no slash"),
        ("model: m\nworkloads: []\ntasks: []", "nothing to measure"),
        ("model: m\nworkloads: [{name: a}, {name: a}]", "`a` is there twice"),
        ("model: m\nworkloads: [{name: a, concurrency: 8, requests: 2}]", "cannot fill"),
        ("model: m\nschemes: [{scheme: awq, checkpoint: x}]", "keep one"),
        ("schemes: [awq]", "`model` is required"),
        ("model: m\nschemes: [awq\n", "not valid YAML"),
        ("", "holds no parameters"),
        (b"model: caf\xe9", "not UTF-8"),
        ("model: m\naccuracy_budget: 1%", r"line 2: .*accuracy to keep.*Did you mean 99\?$"),
        ("model: m\naccuracy_budget: 2", r"Did you mean 98\?"),
        ("model: m\naccuracy_budget: {recovery: 101%}", "at most 100%"),
        ("model: m\naccuracy_budget: {recovery: 9900%}", "at most 100%"),
        ('model: m\nenv: {"A B;touch x;C": 1}', "line 2: .*cannot name a variable"),
        ("model: m\nschemes:\n-\n- {scheme: awq, env: {1A: 1}}", "line 4: .*cannot name a variable"),
        ("model: \u201cm\u201d", "line 1: .*curly quotes"),
        ("model: m\ntasks: [\u2018a.csv\u2019]", "line 2: .*curly quotes"),
        ("model: m\u200b", "line 1: .*invisible space"),
        ("model:\u00a0m", "line 1: .*invisible space"),
        ("model: m\nlimit:\u00a05\nseed: 1", "line 3: .*not valid YAML"),
        ("model: m\ntasks:\n- name: a\n\u00a0\u00a0limit: 5", "line 4: .*invisible space"),
        ("model: m\nlimit: !!bool x", "not valid YAML"),
        ("a: &a [*a]", "nests deeper"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "expands to more"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, content, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("revision: 1.10", {"revision": "1.10"}),
        ("revision: 0123456", {"revision": "0123456"}),
        ("revision: 1234e56", {"revision": "1234e56"}),
        ("schemes: [{checkpoint: c, revision: 1.10}]", {"schemes": [{"checkpoint": "c", "revision": "1.10"}]}),
        ("name: 2026-12-25", {"name": "2026-12-25"}),
        ("name: 1.10", {"name": "1.10"}),
        ("modes:\n- eager\n-\n", {"modes": ["eager"]}),
        ('env: {A: "true", B: true, C: off, D: 010}', {"env": {"A": "true", "B": "1", "C": "off", "D": "010"}}),
        ('tasks: ["Bob\u2019s quiz.csv"]', {"tasks": [{"name": "Bob\u2019s quiz", "file": "Bob\u2019s quiz.csv"}]}),
        ("limit: 1e3\nengine_args: {a: 0.90, b: [1, x]}", {"limit": 1000, "engine_args": {"a": 0.9, "b": [1, "x"]}}),
        ("accuracy_budget: 0.99", {"accuracy_budget": {"recovery": 99.0}}),
        ("accuracy_budget: 100%", {"accuracy_budget": {"recovery": 100.0}}),
    ],
)
def test_a_value_means_what_was_typed(tmp_path, typed, meant):
    values = read(tmp_path, f"model: m\n{typed}").model_dump(exclude_unset=True, exclude={"model"})
    assert values == meant
    assert yaml.safe_load(yaml.safe_dump(values)) == meant  # which takes Python's own types only


@pytest.mark.parametrize(
    "typed",
    [
        *(f"{key}: PATH" for key in ("model", "data_dir", "task_dir", "output_dir", "calibration")),
        *(f"schemes: [{{{key}: PATH}}]" for key in ("checkpoint", "recipe", "torchao_config", "calibration")),
        "tasks: [PATH]",
        "workloads: [{name: a, prompts: PATH}]",
    ],
)
def test_a_path_in_nobodys_home_is_refused(tmp_path, typed):
    model = "" if typed.startswith("model") else "model: m"
    with pytest.raises(BadInputError, match=r"line 1: .*`~nobodyhere` is no user's home"):
        read(tmp_path, typed.replace("PATH", "~nobodyhere/a.txt") + f"\n{model}")


@pytest.mark.parametrize("recovery", [0.5, 1.0, 1.01, 2.0])
def test_a_stored_study_loads_unchanged_where_a_users_would_be_refused(recovery):
    stored = check_study({"model": "m"}).model_dump(mode="json")
    stored["accuracy_budget"]["recovery"] = recovery
    stored |= {"env": {"A B": "true"}, "output_dir": "~nobodyhere/runs", "name": "\u201ca\u201d"}
    assert Study.model_validate(stored).model_dump(mode="json") == stored


def test_a_recipe_keeps_a_date_as_text_and_names_the_line_of_a_fault(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("made: 2026-13-45\nsizes: [128, 0.10]")
    assert yaml.safe_dump(read_yaml(path)) == yaml.safe_dump({"made": "2026-13-45", "sizes": [128, 0.1]})
    path.write_text("a: 1\na: 2")
    with pytest.raises(BadInputError, match=r"recipe\.yaml, line 2"):
        read_yaml(path)


def test_all_of_a_studys_mistakes_are_named_at_once(tmp_path):
    lines = ["model: m", "shemes: [w8a8]", "rouns: 5", "timing_seconds: -1", "workloads: [{name: a, concurency: 4}]"]
    lines += ["schemes: [awk, gtpq]", "tasks: [nowhere.csv]"]
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    with pytest.raises(BadInputError) as refusal:
        read_study(tmp_path / "a.yaml", check_inputs)
    causes = ["`schemes`?", "`rounds`?", "greater than 0", "`concurrency`?", "`awq`?", "`gptq`?", "nowhere.csv"]
    assert [str(refusal.value).count(cause) for cause in causes] == [1] * 7


def test_off_turns_a_setting_off_wherever_it_stands_and_in_a_stored_plan(tmp_path):
    typed = """
        slo: {ttft_ms: 500, tpot_ms: off}
        limit: 50
        divergence_tokens: off
        context_length: off
        workloads: [{name: chat}, {name: batch, slo: off}]
        tasks: [{name: builtin_perplexity, limit: null}, {name: piqa, limit: off}, builtin_last_word]
    """
    study = read(tmp_path, f"model: {write_config(tmp_path / 'model', SMOL_135M)}{textwrap.dedent(typed)}")
    assert check_study(parameters_of(study)).model_dump() == study.model_dump()
    plan = Plan.model_validate_json(make_plan(study, cpu()).model_dump_json())
    assert [workload.slo and workload.slo.describe() for workload in plan.workloads] == [
        "95% of requests within TTFT 500 ms",
        None,
    ]
    assert [plan.limit_of(task) for task in plan.tasks] == [None, None, 50]
    assert (plan.study.divergence_tokens, plan.study.context_length) == (0, None)


def test_strings_from_papermill_are_read_as_meant():
    study = check_study(
        {"model": "m", "limit": "null", "tasks": "[]", "devices": "0,1", "engine_args": "{a-b: 'off', c: '32'}"}
    )
    assert (study.limit, study.tasks, study.devices, study.engine_args) == (None, [], [0, 1], {"a_b": False, "c": 32})


def test_the_notebook_opens_with_a_few_parameters_at_their_real_defaults():
    cells = nbformat.read(ROOT / "notebooks/study.ipynb", 4).cells
    (source,) = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(source).body}
    assert len(values) <= 12
    assert check_study(values).model_dump() == check_study({"model": values["model"]}).model_dump()


def test_the_shipped_schema_is_current_takes_the_ready_studies_and_refuses_mistakes():
    assert SCHEMA.read_text().strip() == study_schema(), "./run schema > params/study.schema.json"
    validator = jsonschema.Draft202012Validator(json.loads(study_schema()))
    for path in READY_STUDIES.glob("*.yaml"):
        validator.validate(read_values(path)[0])
    for mistake in [{"shemes": []}, {"modes": ["fast"]}, {"rounds": 0}, {"workloads": [{"name": "a", "rat": 1}]}]:
        assert not validator.is_valid({"model": "m"} | mistake)


def test_the_manual_has_every_parameter():
    manual = (ROOT / "docs/parameters.md").read_text()
    assert [name for name in Study.model_fields if f"`{name}`" not in manual] == ["from_serve", "repeats"]


def test_a_notebooks_switch_is_read_as_papermill_passes_it():
    assert [is_on({"go": value}, "go") for value in (True, "true", "Yes", 1, False, "false", "off")] == [
        *[True] * 4,
        *[False] * 3,
    ]
    with pytest.raises(BadInputError, match="`go` is `ture`"):
        is_on({"go": "ture"}, "go")


def test_off_in_a_workload_or_a_task_is_not_the_studys_value_and_is_stored_so(tmp_path):
    own = {"workloads": [{"name": "a", "slo": "off"}, {"name": "b"}], "tasks": [{"name": "builtin", "limit": None}]}
    plan = plan_for(write_config(tmp_path, SMOL_135M), slo={"ttft_ms": 100}, limit=5, **own)
    for each in (plan, Plan.model_validate_json(plan.model_dump_json())):
        assert [bool(workload.slo) for workload in each.workloads] == [False, True]
        assert each.limit_of(each.tasks[0]) is None


def test_an_entrys_own_calibration_is_stored_even_where_it_is_the_default(tmp_path):
    schemes = [{"scheme": "awq", "calibration": {"samples": 32}}]
    plan = plan_for(write_config(tmp_path, SMOL_135M), calibration={"samples": 8}, schemes=schemes)
    again = plan_for(**Plan.model_validate_json(plan.model_dump_json()).study.model_dump(mode="json"))
    assert again.scheme("awq").calibration.samples == 32


def test_a_runs_study_file_gives_a_calibration_only_to_the_entry_that_had_one():
    schemes = [{"scheme": "gptq"}, {"scheme": "awq", "calibration": {"samples": 32}}]
    assert values_of(check_study({"model": "m", "schemes": schemes}))["schemes"] == schemes
