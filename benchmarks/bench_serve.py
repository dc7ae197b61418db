"""`vllm bench serve`, called in this process so that taking turns with it does not cost an import each time."""

import contextlib
import io
import os
import time
from typing import Any
from unittest import mock

from quantstudy.serving.server import Endpoint
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser


def bench_serve(
    endpoint: Endpoint,
    model: str,
    lengths: tuple[int, int],
    concurrency: int,
    requests: int,
    seed: int = 0,
    prefix: int = 0,
) -> dict[str, Any]:
    """Its result, with the processor time that it spent from its first request to its last answer."""
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    arguments = parser.parse_args(
        f"--base-url {endpoint.url} --model {model} --served-model-name {endpoint.name} --dataset-name random "
        f"--random-input-len {lengths[0]} --random-output-len {lengths[1]} --num-prompts {requests} --seed {seed} "
        f"--max-concurrency {concurrency} --ignore-eos --temperature 0 --disable-tqdm --save-detailed "
        f"--ready-check-timeout-sec 0 --random-prefix-len {prefix}".split()
    )
    marks = []

    def marking(function: Any) -> Any:
        return lambda *args, **kwargs: marks.append(time.process_time()) or function(*args, **kwargs)

    with (
        mock.patch.dict(os.environ, OPENAI_API_KEY=endpoint.key),
        mock.patch.multiple(
            serve, get_request=marking(serve.get_request), calculate_metrics=marking(serve.calculate_metrics)
        ),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        result = serve.main(arguments)
    if result["total_output_tokens"] != requests * lengths[1]:
        raise RuntimeError(f"vllm bench serve lost requests: {set(result['errors'])}")
    return result | {"cpu_seconds": marks[-1] - marks[0]}
