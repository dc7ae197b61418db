"""Figures that follow from a variant's speed and size: cost, bandwidth, and when compiling has paid for itself."""

import math
from collections.abc import Iterator

from quantstudy.analysis.intervals import Interval
from quantstudy.analysis.speed import Figure
from quantstudy.models.footprint import dtype_bytes, kv_value_bytes
from quantstudy.runs.records import Block, Proof
from quantstudy.schemes.scheme import Scheme


def cost_per_million_tokens(tokens_per_second: Interval, price_per_hour: float) -> Interval:
    value, high, low = (price_per_hour / 3600 / rate * 1e6 for rate in tokens_per_second)
    return Interval(value, low, high)


def compile_payback_tokens(compile_seconds: float, tokens_per_second: float, speedup: Interval) -> Interval:
    """The output tokens after which compiling has paid for itself. Infinite where it saves nothing."""
    tokens = compile_seconds * tokens_per_second
    value, high, low = (tokens / (ratio - 1) if ratio > 1 else math.inf for ratio in speedup)
    return Interval(value, low, high)


def single_user_figures(
    block: Block, speeds: dict[str, Interval], proof: Proof, scheme: Scheme, bandwidth: float | None
) -> Iterator[Figure]:
    """Prefill apart from decode, from a typical block's lengths. For one user, neither waits for the other."""
    decode = _per_second(1, speeds["median_tpot_ms"])
    computed_tokens = block.input_tokens - block.cached_tokens / len(block.ttft_ms)
    yield "prefill_throughput", _per_second(computed_tokens, speeds["median_ttft_ms"]), "tokens/s"
    yield "decode_throughput", decode, "tokens/s"
    if size := _bytes_read_per_token(block, proof, scheme):
        yield "decode_bandwidth", decode.map(lambda rate: rate * size / 1e9), "GB/s"
        if bandwidth:
            yield "bandwidth_utilization", decode.map(lambda rate: rate * size / bandwidth), "share"


def _per_second(tokens: float, milliseconds: Interval) -> Interval:
    value, high, low = (1000 * tokens / time if time else math.inf for time in milliseconds)
    return Interval(value, low, high)


def _bytes_read_per_token(block: Block, proof: Proof, scheme: Scheme) -> float | None:
    """The bytes that one decode step reads: the weights and the KV cache. None with experts, whose use is unknown."""
    shape = scheme.source.shape
    if shape.has_experts:
        return None
    looked_up = shape.embedding_parameters - shape.vocabulary * shape.hidden_size  # an untied table: one row is read
    token_bytes = shape.kv_values_per_token * kv_value_bytes(proof.kv_cache_dtype, proof.dtype)
    if scheme.footprint:
        token_bytes = scheme.footprint.kv_bytes_per_token * scheme.devices
    kv_bytes = token_bytes * (block.input_tokens + block.output_tokens / 2)
    return proof.weight_bytes - looked_up * dtype_bytes(proof.dtype) + kv_bytes
