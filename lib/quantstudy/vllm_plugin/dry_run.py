"""Puts a `vllm serve` command through vLLM's own parser and config, and starts nothing."""

import functools
from typing import Any, NoReturn

from quantstudy.vllm_plugin import pretended_gpu


class UsageError(ValueError):
    """vLLM's parser does not take the command line."""


@functools.cache
def _parser() -> Any:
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
    return parser


def engine_config(command: list[str]) -> Any:
    """The `VllmConfig` that a server would run with."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext

    args = _parser().parse_args(command[1:])
    ServeSubcommand().validate(args)
    args.model = args.model_tag
    with pretended_gpu.without_kernels():
        return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
