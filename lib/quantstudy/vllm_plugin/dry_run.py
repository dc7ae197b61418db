"""Puts a `vllm serve` command through vLLM's own parser and config, and starts nothing."""

import argparse
import contextlib
import copy
import functools
import json
import re
from typing import Any, NoReturn
from unittest import mock

from quantstudy.config.flags import Flags, as_words
from quantstudy.vllm_plugin import pretended_gpu


class UsageError(ValueError):
    """vLLM does not take the command line, whatever the model."""


@functools.cache
def _parsers() -> tuple[Any, Any]:
    """That of `vllm`, and that of `serve`."""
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


def as_vllm_reads(flags: Flags) -> Flags:
    """The flags under their full names, with sizes as numbers and dotted keys as mappings."""
    parser, serve = _parsers()
    switches = {action.dest for action in serve._actions if isinstance(action, argparse._StoreTrueAction)}  # no --no-
    words = as_words({name: value for name, value in flags.items() if value is not False or name not in switches})
    for place, word in enumerate(words):  # a study's keys have lost their dashes and their case
        short = re.sub(r"^--o(?=\d?$)", "--O", word)[1:]
        if word.startswith("--") and short.partition(".")[0].rstrip("0123") in [*serve._option_string_actions, "-O"]:
            words[place] = short
    with mock.patch.object(serve, "_get_values", wraps=serve._get_values) as taken:
        args = parser.parse_args(["serve", "any", *words])
    read = {}
    for action, texts in (call.args for call in taken.call_args_list if call.args[0].option_strings):
        name = next(option for option in action.option_strings if option.startswith("--"))
        read[name[2:].replace("-", "_")] = _value_of(action, texts, getattr(args, action.dest))
    return read


def _value_of(action: argparse.Action, texts: list[str], parsed: Any) -> Any:
    if not texts:
        return parsed if isinstance(action, argparse.BooleanOptionalAction) else True
    if isinstance(parsed, int | float):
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
    args.model = args.model_tag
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
    """Those for tool calls and reasoning. One from the user's own plugin is left to the server, which runs that."""
    try:
        from vllm.entrypoints.launchers.launcher import validate_api_server_args
    except ImportError:
        from vllm.entrypoints.common.cli_args import validate_api_server_args

    if not (args.tool_parser_plugin or args.reasoning_parser_plugin):
        validate_api_server_args(args)
