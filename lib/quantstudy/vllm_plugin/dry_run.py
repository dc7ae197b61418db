"""Puts a `vllm serve` command through vLLM's own parser and config, and starts nothing."""

import argparse
import contextlib
import copy
import functools
import json
import re
from typing import Any, NoReturn
from unittest import mock

from quantstudy.config.flags import Flags
from quantstudy.redaction import references_in
from quantstudy.vllm_plugin import pretended_gpu


class UsageError(ValueError):
    """vLLM does not take the command line, whatever the model."""


@functools.cache
def _parsers() -> tuple[Any, Any]:
    """The parsers of `vllm` and of `vllm serve`, which raise where they would exit."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UsageError(message)

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would not see a pretended GPU
    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = refuse
    serve.error = refuse
    return parser, serve


def given_flags(words: list[str], from_study: bool) -> Flags:
    """The flags that vLLM's parser takes from these words, under their full names and with values that JSON holds."""
    parser, serve = _parsers()
    convert = serve._get_values
    flags: Flags = {}
    switches = []

    def convert_and_note(action: argparse.Action, texts: list[str]) -> Any:
        if isinstance(action, argparse._HelpAction):
            raise UsageError("--help starts no server")
        parsed = texts if references_in(texts) else convert(action, texts)
        if isinstance(action, argparse.BooleanOptionalAction):  # only the result tells --x from --no-x
            switches.append(action.dest)
        if isinstance(action, argparse._AppendAction):
            flags[action.dest] = [*flags.get(action.dest, []), *texts]
        elif action.option_strings or texts:
            flags[action.dest] = _value_of(action, texts, parsed)
        return parsed

    try:
        with mock.patch.object(serve, "_get_values", convert_and_note):
            args = parser.parse_args(["serve", *(["any", *_with_spelling_restored(words)] if from_study else words)])
    except Exception as error:  # for a config file, also those of the system and of YAML
        raise UsageError(str(error)) from error
    flags |= {name: getattr(args, name) for name in switches}
    model = flags.pop("model_tag", None)
    if model and not from_study:
        flags["model"] = model
    return {name: value for name, value in flags.items() if value is not None}


def _with_spelling_restored(words: list[str]) -> list[str]:
    """Spells a study's keys as vLLM's flags. They have lost their dashes and case, and may negate a plain switch."""
    options = _parsers()[1]._option_string_actions
    restored = []
    for word in words:
        short = re.sub(r"^--o(?=\d?$)", "--O", word)[1:]
        if word.startswith("--") and short.partition(".")[0].rstrip("0123") in [*options, "-O"]:
            restored.append(short)
        elif not (word.startswith("--no-") and isinstance(options.get(f"-{word[4:]}"), argparse._StoreTrueAction)):
            restored.append(word)
    return restored


def _value_of(action: argparse.Action, texts: list[str], parsed: Any) -> Any:
    """A number as vLLM read it, a mapping for JSON, and otherwise the text that was typed."""
    if not texts:
        return True
    if isinstance(parsed, int | float) or (parsed is None and action.default is None):
        return parsed
    values: list[Any] = list(texts)
    with contextlib.suppress(ValueError):
        values = [json.loads(text) if text.startswith("{") else text for text in texts]
    return values if action.nargs in ("+", "*") else values[0]


def engine_config(command: list[str]) -> Any:
    """The `VllmConfig` that a server would run with."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext

    args = copy.deepcopy(_parsers()[0].parse_args(command[1:]))  # vLLM changes the parser's own defaults
    args.model = args.model_tag or args.model
    args.structured_outputs_config.reasoning_parser = (
        args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    )
    try:
        ServeSubcommand().validate(args)
        _check_parsers(args)
    except Exception as error:  # it refuses with a TypeError, a KeyError and errors of its own
        raise UsageError(str(error).strip("\"'")) from error
    with pretended_gpu.without_kernels():
        return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _check_parsers(args: Any) -> None:
    """Checks the parsers of tool calls and reasoning. One from a user's plugin is left to the server that runs it."""
    try:
        from vllm.entrypoints.launchers.launcher import validate_api_server_args
    except ImportError:
        from vllm.entrypoints.common.cli_args import validate_api_server_args

    if not (args.tool_parser_plugin or args.reasoning_parser_plugin):
        validate_api_server_args(args)
