"""This module turns a user's `vllm serve` command into the keys of a study.

The command is split into words and never run. vLLM's own parser then reads the words.
"""

import contextlib
import itertools
import os
import re
import shlex
from typing import Any

from quantstudy import redaction
from quantstudy.config.fields import MAX_FILE_BYTES, as_mapping, normal_key
from quantstudy.config.flags import Flags, merged
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError
from quantstudy.files import read_text, suffix_of, user_path
from quantstudy.hardware import vllm_build
from quantstudy.processes.inspector import parse_flags

Variables = dict[str, str]

_SERVER = re.compile(r"(\S*/)?vllm serve|-m vllm\.entrypoints\.\S+")
_IMAGE = re.compile(r"(\w[\w.:-]*/)*vllm/vllm-openai[\w-]*([:@]\S+)?")  # its entry point is `vllm serve`
# A line of a unit file, of YAML or of a Dockerfile. Such files are refused, as their variables would be missed.
_NO_SCRIPT = re.compile(r"^(\[[\w:.-]+\]\s*$|[\w-]+:\s|FROM )", re.MULTILINE)
_CONFIG_FILE = re.compile(r"""^["']?model["']?\s*:""", re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELLS = "\ue000"  # stands for a `$` or a backtick that a shell would act on
_QUOTING = re.compile(r"""'[^']*'|\\.|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|[$`]""", re.DOTALL)
_ONLY_A_SHELL_KNOWS = re.compile(rf"{_SHELLS}(\{{[^}}]*\}}?|\([^)]*\)?|\w+|\S*)")
_LEFT_TO_THE_SHELL = re.compile(r".*(PATH|TOKEN)")  # a study's servers inherit these
_ALSO_KEYS = ["model", "revision", "trust_remote_code"]  # flags that are keys of a study
_HOW_IT_IS_REACHED = ("host", "uds", "middleware")
_FLAG_OF_KEY = {
    "dtype": "dtype",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "tensor_parallel": "tensor_parallel_size",
    "pipeline_parallel": "pipeline_parallel_size",
}


def with_command_read(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces the key `serve` with the keys that its command sets. A key that the study sets itself wins."""
    given = {normal_key(key): value for key, value in values.items()}
    command = given.get("serve")
    if not command:
        return values
    if not isinstance(command, str):
        raise BadInputError("`serve` is a command, or the path of a file that holds one.")
    words, env = _without_shell_variables(*_arguments_in(command.strip()))
    flags = parse_flags(words, on_gpu=vllm_build() == "gpu")
    for key, flag in _FLAG_OF_KEY.items():
        if given.get(key) not in (None, Study.model_fields[key].default):
            flags.pop(flag, None)
    found = _as_study(flags, env)
    if given.get("model") not in (None, found["model"]):
        raise BadInputError(f"`serve` names the model {found['model']}, and `model` another. Remove `model`.")
    for name, value in found.items():
        in_study = given.get(name)
        with contextlib.suppress(ValueError):  # validation reports a malformed value later
            in_study = merged(value, as_mapping(in_study)) if isinstance(value, dict) else in_study
        found[name] = value if in_study is None else in_study
    return {key: value for key, value in values.items() if normal_key(key) not in ("serve", *found)} | found


def _as_study(flags: Flags, env: Variables) -> dict[str, Any]:
    if "model" not in flags:
        raise BadInputError("`serve` names no model. Write it right after `vllm serve`.")
    if "config" in flags:
        raise BadInputError("vLLM does not read a config file after `--config=`. Write `--config FILE`.")
    study = {name: flags.pop(name) for name in _ALSO_KEYS if name in flags}
    reached = {"flags": {name: flags.pop(name) for name in _HOW_IT_IS_REACHED if name in flags}, "env": {}}
    if devices := env.pop("CUDA_VISIBLE_DEVICES", ""):
        reached["env"] = {"CUDA_VISIBLE_DEVICES": devices}
    if re.fullmatch(r"\d+(,\d+)*", devices):
        study["devices"] = devices
    return study | {"engine_args": flags, "env": env, "from_serve": reached}


def _arguments_in(given: str) -> tuple[list[str], Variables]:
    """The words after `vllm serve` in a command, a script or vLLM's config file, and the server's variables."""
    is_file = os.path.isfile(user_path(given))  # noqa: PTH113
    text = read_text(user_path(given), MAX_FILE_BYTES) if is_file else given
    if is_file and suffix_of(given) in (".yaml", ".yml") and _CONFIG_FILE.search(text):
        return ["--config", str(user_path(given))], {}
    exported: Variables = {}
    servers = []
    for words in [] if _NO_SCRIPT.search(text) else _commands_in(text):
        if words[0] == "export":
            exported |= _assignments(words)
        elif words[0] != "echo" and (server := _server_in(words, exported)):
            servers.append(server)
    if len(servers) > 1:
        raise BadInputError(f"`serve` holds {len(servers)} commands that start vLLM. Give exactly one.")
    if not servers:
        what = f"{given} is" if is_file else "`serve` is no file, and"
        raise BadInputError(
            f"{what} not a command that can be read whole: `vllm serve`, a `docker run` of vLLM's image without "
            "`--env-file`, a script with one of those, or vLLM's config file. From a manifest, a compose file or a "
            "unit, paste the server's variables and arguments, as in `serve: NAME=value vllm serve MODEL --flag value`."
        )
    return servers[0]


def _server_in(words: list[str], exported: Variables) -> tuple[list[str], Variables] | None:
    """The server's arguments and variables, if this simple command starts one."""
    pairs = [" ".join(pair) for pair in itertools.pairwise(words)]
    starts = [at + 2 for at, pair in enumerate(pairs) if _SERVER.fullmatch(pair)]
    is_container = any(re.fullmatch(r"(\S*/)?(docker|podman|container) run", pair) for pair in pairs)
    if is_container and not any(word.startswith("--entrypoint") for word in words):
        starts += [at + 1 for at, word in enumerate(words) if _IMAGE.fullmatch(word)]
    if not starts or any(word.startswith("--env-file") for word in words):
        return None
    before, arguments = words[: starts[0]], words[starts[0] :]
    if arguments[:1] == ["serve"]:  # as after `-m vllm.entrypoints.cli.main`
        del arguments[0]
    env = exported | _assignments(before)
    return arguments, _container_variables(before, env) if is_container else env


def _container_variables(options: list[str], outside: Variables) -> Variables:
    """Finds the variables that `-e` gives a container. With a name alone, it passes on the shell's value."""
    env: Variables = {}
    for previous, word in itertools.pairwise(options):
        if previous in ("-e", "--env") or word.startswith(("--env=", "-e")):
            variable = re.sub(r"^(--env=|-e=?)", "", word)
            env |= {variable: outside[variable]} if variable in outside else _assignments([variable])
    return env


def _assignments(words: list[str]) -> Variables:
    return {found[1]: found[2] for word in words if (found := _ASSIGNMENT.fullmatch(word))}


def _without_shell_variables(words: list[str], env: Variables) -> tuple[list[str], Variables]:
    """Refuses values that only a shell could fill in, but for those that a study does not need."""
    words = [word for word in words if word not in (f"{_SHELLS}@", f"{_SHELLS}{{@}}")]
    env = {name: value for name, value in env.items() if not (_SHELLS in value and _LEFT_TO_THE_SHELL.fullmatch(name))}
    for at, (previous, word) in enumerate(itertools.pairwise(["", *words])):
        flag, equals, _ = word.partition("=") if word.startswith("-") else ("", "", word)
        if _SHELLS in word and normal_key(flag or previous) == "api_key":
            words[at] = f"{flag}{equals}{_key_reference(word, 'API_KEY')}"
    if _SHELLS in env.get("VLLM_API_KEY", ""):
        env["VLLM_API_KEY"] = _key_reference(env["VLLM_API_KEY"], "VLLM_API_KEY")
    if unknown := [f"${name}" for text in [*words, *env.values()] for name in _ONLY_A_SHELL_KNOWS.findall(text)]:
        names = ", ".join(dict.fromkeys(unknown)).replace(_SHELLS, "")
        raise BadInputError(f"The command of `serve` uses {names}, which only a shell knows. Write out each value.")
    return words, env


def _key_reference(word: str, usual_name: str) -> str:
    """Returns a reference to the user's API key, by their own variable. A study's servers have keys of their own."""
    variable = re.fullmatch(rf"(?:--[\w-]+=)?{_SHELLS}\{{?([A-Za-z_]\w*)\}}?", word)
    name = variable[1] if variable else usual_name
    redaction.keep({name: redaction.value_of(name) or "left-to-the-shell"})
    return f"${{{name}}}"


def _commands_in(script: str) -> list[list[str]]:
    """The words of each simple command, without its redirections."""

    def marked(found: re.Match[str]) -> str:
        """Drops a comment or a line's continuation, and marks each `$` or backtick that a shell would expand."""
        if found[0] == "\\\n" or found[0].startswith("#"):
            return ""
        return found[0] if found[0][0] in "'\\" else re.sub(r"(?<!\\)[$`]", _SHELLS, found[0].replace("\\\n", ""))

    text = _QUOTING.sub(marked, re.sub(r"\\[ \t]+\n", "\\\\\n", script))
    lexer = shlex.shlex(re.sub(r" \d(?=>)", " ", text), posix=True, punctuation_chars=";&|<>\n")
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t\r", "", True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip(";&|<>\n"):
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError as error:
        raise BadInputError(f"The command of `serve` cannot be split into words: {error}. Check its quotes.") from None
    return [words for words in commands if words]
