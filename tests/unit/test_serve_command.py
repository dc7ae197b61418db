"""A user's own command as a study."""

from unittest import mock

import pytest
from helpers import configs
from helpers.configs import plan_for, write_config
from helpers.made_up_runs import block, outcome, timed_run
from helpers.studies import files_holding
from quantstudy.analysis.frames import Results
from quantstudy.analysis.metrics import speed_metrics
from quantstudy.cache import work_folder
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.processes import inspector
from quantstudy.report.deploying import deployed, describe_change
from quantstudy.runs.records import VariantKey
from quantstudy.serving.proof import find_mismatch

SAME = {
    "one line": "vllm serve org/m --max-model-len 2048 --no-enable-prefix-caching",
    "continued": "vllm serve org/m \\\n  --max-model-len=2048 \\ \n  --no-enable-prefix-caching",
    "module": "python3 -u -m vllm.entrypoints.openai.api_server --model org/m --max_model_len 2048 "
    "--no-enable-prefix-caching",
    "script": "#!/bin/sh\n# vllm serve old/m\nset -e; cd $HOME\nexec /opt/bin/vllm serve 'org/m' --max-model-len 2048 "
    '--no-enable-prefix-caching "$@" > log 2>&1 &\n',
    "windows": "vllm serve org/m \\\r\n --max-model-len 2048 --no-enable-prefix-caching\r\n",
    "model last": "vllm serve --max-model-len 2K --no-enable-prefix-caching org/m",
    "docker": "sudo docker run --name vllm-openai -v /data/vllm/vllm-openai:/data -p 80:8000 vllm/vllm-openai:v1 \\\n"
    " --model org/m --max-model-len 2048 --no-enable-prefix-caching",
    "other image": "docker run --rm org/image vllm serve org/m --max-model-len 2048 --no-enable-prefix-caching",
    "config.yaml": "model: org/m\nmax-model-len: 2048\nno-enable-prefix-caching: true\n",
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_study(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name].encode())
    study = check_study({"serve": str(tmp_path / name)})
    assert (study.model, study.engine_args) == ("org/m", {"max_model_len": 2048, "enable_prefix_caching": False})


def test_a_container_has_only_the_variables_that_it_is_given():
    script = "export A=1 B=2\ndocker run -e A --env C=3 --env=D=4 -eE=5 -e HF_TOKEN=$HF_TOKEN vllm/vllm-openai org/m"
    assert check_study({"serve": script}).env == {"A": "1", "C": "3", "D": "4", "E": "5"}


NOT_READ_WHOLE = {
    "llm.service": "[Service]\nEnvironment=A=1\nExecStart=/usr/bin/env vllm serve org/m\n",
    "pod.yaml": "kind: Pod\nspec:\n  containers:\n    - args:\n        - vllm serve org/m\n---\nkind: Service\n",
    "compose.yml": "services:\n  llm:\n    image: vllm/vllm-openai\n    command: --model org/m\n",
    "Dockerfile": "FROM python\nENV A=1\nCMD vllm serve org/m\n",
    "env-file.sh": "docker run --env-file prod.env vllm/vllm-openai org/m\n",
    "entrypoint.sh": "docker run --entrypoint bash vllm/vllm-openai -c 'vllm serve org/m'\n",
}


@pytest.mark.parametrize("name", NOT_READ_WHOLE)
def test_what_cannot_be_read_whole_is_refused_with_what_to_paste(tmp_path, name):
    (tmp_path / name).write_text(NOT_READ_WHOLE[name])
    with pytest.raises(BadInputError, match=r"paste .* `serve: NAME=value vllm serve MODEL"):
        check_study({"serve": str(tmp_path / name)})


@pytest.fixture
def plan_of(tmp_path):
    """Plans `vllm serve` of a model with these arguments, on an H100."""

    def plan(arguments, config=configs.QWEN_06B, **keys):
        model = write_config(tmp_path / "model", config)
        return plan_for(model, "H100", serve=f"vllm serve {model} {arguments}", **{"schemes": []} | keys)

    return plan


def test_values_reach_the_server_as_they_were_typed(plan_of):
    plan = plan_of(
        "--default-chat-template-kwargs.enable_thinking false --hf-overrides.x.factor 4.0 --served-model-name 32k "
        "--middleware a.First --middleware b.Second"
    )
    printed = configs.deployed(plan.variants[0])
    typed = ['{"enable_thinking": false}', '{"x": {"factor": 4.0}}', "name 32k", "a.First --middleware b.Second"]
    assert [words for words in typed if words not in printed] == []
    assert plan.chat_template_kwargs == {"enable_thinking": False}


def test_a_studys_flags_take_the_same_road(tmp_path):
    flags = {"hf-overrides.X.on": False, "served_model_name": "32k", "O": 0, "disable_log_stats": False}
    plan = plan_for(write_config(tmp_path, configs.QWEN_06B), "H100", schemes=[], engine_args=flags)
    read = {"hf_overrides": {"X": {"on": False}}, "served_model_name": ["32k"], "optimization_level": "0"}
    assert (plan.schemes[0].settings.flags, plan.schemes[0].modes) == (read, ["eager"])


@pytest.mark.parametrize(("given", "trusts"), [(None, True), (False, False)])
def test_the_studys_keys_win_where_they_are_set(given, trusts):
    command = "vllm serve org/m --trust-remote-code --dtype half --gpu-memory-utilization 0.5 --seed 1"
    keys = {"dtype": "bfloat16", "gpu_memory_utilization": 1, "engine_args": "{block_size: 32}"}
    study = check_study({"serve": command, "trust_remote_code": given} | keys)
    assert (study.trust_remote_code, study.engine_args) == (trusts, {"seed": 1, "block_size": 32})


def test_the_memory_share_is_vllms_unless_the_user_gives_one(plan_of):
    left, written, lower = (plan_of("", gpu_memory_utilization=share).variants[0] for share in (None, 0.92, 0.9))
    assert "--gpu-memory-utilization" not in [*left.command.words, *configs.deployment(left).words]
    assert left.kv_cache_tokens == written.kv_cache_tokens > lower.kv_cache_tokens


@pytest.mark.parametrize(
    ("arguments", "mode", "flag"),
    [
        ("--enforce-eager", "eager", "--enforce-eager"),
        ("-O0", "eager", "--optimization-level 0"),
        ("-cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY", "graphs", "FULL_DECODE_ONLY"),
        ("-cc.cudagraph_mode=NONE", "compiled", '{"cudagraph_mode": "NONE"}'),
    ],
)
def test_the_mode_is_what_vllm_makes_of_the_command(plan_of, arguments, mode, flag):
    (theirs,) = plan_of(arguments).variants
    assert (theirs.mode, theirs.status) == (mode, "ready")
    assert flag in theirs.command.in_shell()
    every = plan_of(arguments, modes="eager, graphs, compiled").variants
    assert [(other.status, flag in other.command.in_shell()) for other in every] == [
        ("ready", other.mode == mode) for other in every
    ]


def test_a_command_that_compiles_without_graphs_is_proved_so(plan_of):
    proof = outcome("baseline", "compiled", "NONE").proof
    without, usual = (plan_of(arguments).schemes[0] for arguments in ("-cc.cudagraph_mode=NONE", ""))
    assert find_mismatch(proof, without, "compiled", on_gpu=True) is None
    assert "CUDA graphs" in find_mismatch(proof, usual, "compiled", on_gpu=True)


def test_an_architecture_that_vllm_never_compiles_has_graphs(plan_of):
    (theirs,) = plan_of("--kv-cache-dtype fp8", configs.FP4_EXPERTS).variants
    assert (theirs.mode, theirs.status) == ("graphs", "ready")
    assert "VLLM_USE_BREAKABLE_CUDAGRAPH" not in theirs.command.env


def test_a_command_may_name_the_format_of_its_checkpoint(plan_of):
    awq = configs.QWEN_06B | {"quantization_config": configs.AWQ}
    assert plan_of("--quantization awq_marlin", awq).variants[0].status == "ready"


def test_a_key_stays_out_of_the_inspectors_cache_and_log(plan_of, monkeypatch):
    monkeypatch.setenv("PORT", "8123")
    plan = plan_of("--api-key sk-0123456789", engine_args={"port": "${PORT}"})
    assert (plan.study.engine_args["api_key"], plan.study.engine_args["port"]) == (["${API_KEY}"], "${PORT}")
    with pytest.raises(BadInputError, match="unrecognized arguments: --apikey"):
        plan_of("--apikey sk-0123456789")
    assert files_holding("sk-0123456789", work_folder("plans")) + files_holding("sk-0123", work_folder("logs")) == []


def test_nothing_is_run_and_what_only_a_shell_knows_is_asked_for_by_name(tmp_path):
    with pytest.raises(BadInputError, match=r"uses \$MODEL, \$\{TP\}, \$\(touch"):
        check_study({"serve": f'vllm serve $MODEL -tp ${{TP}} --seed "$(touch {tmp_path}/ran)"'})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"serve": "start.sh"}, "is no file, and not a command"),
        ({"serve": "vllm serve a; vllm serve b"}, "2 commands"),
        ({"serve": "vllm serve a --seed '1"}, "Check its quotes"),
        ({"serve": "vllm serve --seed 1"}, "names no model"),
        ({"serve": "vllm serve a --help"}, "starts no server"),
        ({"serve": "vllm serve a --config nowhere.yaml"}, "nowhere.yaml"),
        ({"serve": "vllm serve a", "model": "b"}, "Remove `model`"),
    ],
)
def test_a_bad_command_is_explained(values, message):
    with pytest.raises(BadInputError, match=message):
        check_study(values)


def test_the_answer_is_their_command_changed_and_their_key_is_not_stored(tmp_path):
    model = write_config(tmp_path / "model", configs.SMOL_135M)
    command = f"VLLM_LOGGING_LEVEL=ERROR vllm serve {model} --host 0.0.0.0 --max-num-seqs 12 --api-key sk-0123456789"
    results = Results(timed_run(tmp_path, lambda *_: 1, losses={}, serve=command, schemes="int8wo"))
    theirs, ours = (VariantKey(scheme, "compiled") for scheme in ("baseline", "int8wo"))
    assert results.keys == [theirs, ours]
    assert describe_change(results, theirs).startswith("Keep it.")
    assert describe_change(results, ours).startswith("Add `--quantization torchao`")
    printed = deployed(results, ours, "out").in_shell()
    assert all(part in printed for part in ["VLLM_LOGGING_LEVEL=ERROR", "--host 0.0.0.0", "--max-num-seqs 12"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sk-0123456789" in path.read_bytes()]


def test_a_command_that_speculates_is_timed_on_real_text_with_its_own_sampling(tmp_path):
    draft = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
    model = write_config(tmp_path, configs.LLAMA_8B)
    plan = plan_for(model, "H100", serve=f"vllm serve {model} --speculative-config '{draft}'", schemes="fp8")
    assert {(workload.real_text, workload.sampling) for workload in plan.workloads} == {(True, "own")}
    blocks = [block("a", "eager", 1, round, drafted_tokens=40, accepted_tokens=10) for round in range(3)]
    assert next(metric.value for name, metric, _ in speed_metrics(blocks, None) if name == "acceptance_rate") == 0.25


@pytest.fixture
def inspectors(monkeypatch, tmp_path):
    """Each inspector that starts, as a stand-in, outside the block that keeps the tests' own up."""
    started = []

    def start(*_):
        started.append(mock.Mock(**{"call.return_value": {"facts": {"model": "org/model"}}}))
        return started[-1]

    monkeypatch.setenv("QUANTSTUDY_CACHE", str(tmp_path))
    monkeypatch.setattr(inspector, "Remote", start)
    monkeypatch.setattr(inspector, "_processes", {})
    monkeypatch.setattr(inspector, "_users", [])
    return started


def test_the_inspector_that_read_a_command_serves_the_next_planning_and_then_stops(inspectors):
    inspector.parse_flags(["org/model"], on_gpu=False)
    with inspector.inspecting():
        inspector.ask("tasks", {"task_dir": None}, [])
        assert [started.stop.called for started in inspectors] == [False]
    assert [started.stop.called for started in inspectors] == [True]


def test_an_interrupted_inspector_is_not_asked_again(inspectors):
    inspector.parse_flags(["org/model"], on_gpu=False)
    inspectors[0].call.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        inspector.parse_flags(["org/other"], on_gpu=False)
    inspector.parse_flags(["org/other"], on_gpu=False)
    assert [started.stop.called for started in inspectors] == [True, False]
