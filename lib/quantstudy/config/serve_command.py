"""A user's own `vllm serve` command, as the keys of a study. It is split into words, and never run."""

import os
import re
import shlex
from typing import Any

from quantstudy.config.fields import normal_key
from quantstudy.config.flags import Flags, config_file_flags, merged, roughly_as_vllm_reads
from quantstudy.errors import BadInputError
from quantstudy.files import read_text, suffix_of, user_path

_MOST_BYTES = 256_000
_START = re.compile(r"(\S*/)?vllm serve\b|(\S*/)?python[\d.]* (-\w )*-m vllm\.entrypoints\.\S+( serve\b)?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELLS = "\ue000"  # stands for a `$` or a backtick that a shell would act on
_QUOTING = re.compile(r"""'[^']*'|\\.|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|[$`]""", re.DOTALL)
_ONLY_A_SHELL_KNOWS = re.compile(rf"{_SHELLS}(\{{[^}}]*\}}?|\([^)]*\)?|\w+|\S*)")
_LEFT_TO_THE_SHELL = re.compile(r".*(PATH|TOKEN)")  # a study's servers inherit these
_KEYS = ("api_key", "VLLM_API_KEY")
_HOW_IT_IS_REACHED = ("host", "uds", "middleware")


def with_command_read(values: dict[str, Any]) -> dict[str, Any]:
    """The study's keys, with those that `serve` gives in its place. The study's own lie over them."""
    own = {normal_key(key): key for key in values}
    given = values.get(own.get("serve", ""))
    if not given:
        return values
    if not isinstance(given, str):
        raise BadInputError("`serve` is a command, or the path of a file that holds one.")
    flags, env = _read(given.strip())
    found = _as_study(roughly_as_vllm_reads(flags), env)
    if values.get(own.get("model", "")) not in (None, found["model"]):
        raise BadInputError(f"`serve` names the model {found['model']}, and `model` another. Remove `model`.")
    values = {key: value for key, value in values.items() if key != own["serve"]}
    for name, value in found.items():
        theirs = values.pop(own.get(name, ""), None)
        both = isinstance(value, dict) and isinstance(theirs, dict)
        values[name] = merged(value, theirs) if both else theirs or value
    return values


def _read(given: str) -> tuple[Flags, dict[str, str]]:
    is_file = os.path.isfile(user_path(given))  # noqa: PTH113
    if is_file and suffix_of(given) in (".yaml", ".yml"):
        return _normal(config_file_flags(given)), {}
    env: dict[str, str] = {}
    commands = []
    for words in _commands_in(read_text(user_path(given), _MOST_BYTES) if is_file else given):
        begins = next((at for at in range(len(words)) if _START.match(" ".join(words[at : at + 6]))), None)
        if words[0] == "export" or begins is not None:
            env |= {found[1]: found[2] for word in words[:begins] if (found := _ASSIGNMENT.fullmatch(word))}
        if begins is not None and words[0] != "echo":
            start = _START.match(" ".join(words[begins : begins + 6]))
            assert start
            commands.append(words[begins + len(start[0].split()) :])
    if len(commands) != 1:
        what = f"{given} holds" if is_file else "`serve` is no file, and holds"
        raise BadInputError(f"{what} {len(commands)} commands such as `vllm serve MODEL ...`. Give exactly one.")
    flags = _flags_in([word for word in commands[0] if word not in (f"{_SHELLS}@", f"{_SHELLS}{{@}}")])
    env = {name: value for name, value in env.items() if not (_SHELLS in value and _LEFT_TO_THE_SHELL.fullmatch(name))}
    for holder in (flags, env):  # a study needs no key, and the printed command asks the shell for it
        holder.update({name: "left-to-the-shell" for name in _KEYS if _SHELLS in str(holder.get(name))})
    texts = [text for value in (flags | env).values() for text in (value if isinstance(value, list) else [str(value)])]
    if unknown := [f"${name}" for text in texts for name in _ONLY_A_SHELL_KNOWS.findall(text)]:
        names = ", ".join(dict.fromkeys(unknown)).replace(_SHELLS, "")
        raise BadInputError(f"The command of `serve` uses {names}, which only a shell knows. Write out each value.")
    if config := flags.pop("config", None):
        flags = _normal(config_file_flags(config)) | flags
    return flags, env


def _commands_in(script: str) -> list[list[str]]:
    """The words of each simple command, without its redirections."""

    def marked(found: re.Match[str]) -> str:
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


def _flags_in(words: list[str]) -> Flags:
    """Under the names that were typed, which vLLM's parser then resolves."""
    values: dict[str, list[str]] = {"model": []}
    own = values["model"]
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            own = values[normal_key(name)] = [value] if equals else []
        else:
            own.append(word)
    switches = [name for name, own in values.items() if not own and name != "model"]
    flags: Flags = {name.removeprefix("no_"): not name.startswith("no_") for name in switches}
    return flags | {name: own if len(own) > 1 else own[0] for name, own in values.items() if own}


def _normal(flags: Flags) -> Flags:
    return {normal_key(name): value for name, value in flags.items()}


def _as_study(flags: Flags, env: dict[str, str]) -> dict[str, Any]:
    model = flags.pop("model", None)
    if not isinstance(model, str):
        raise BadInputError("`serve` must name one model, right after `vllm serve` or as `--model`.")
    study: dict[str, Any] = {name: flags.pop(name) for name in ("revision", "trust_remote_code") if name in flags}
    reached = {name: flags.pop(name) for name in _HOW_IT_IS_REACHED if name in flags}
    is_eager = flags.pop("enforce_eager", False) or str(flags.get("o", flags.get("optimization_level"))) == "0"
    if re.fullmatch(r"\d+(,\d+)*", devices := env.pop("CUDA_VISIBLE_DEVICES", "")):
        study["devices"] = devices
    return study | {
        "model": model,
        "modes": ["eager" if is_eager else "compiled"],
        "engine_args": flags,
        "env": env,
        "found": {"serve": {"flags": reached, "env": {"CUDA_VISIBLE_DEVICES": devices} if devices else {}}},
    }
