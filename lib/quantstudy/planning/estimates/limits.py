"""What no server can beat on a named card, by its memory's bandwidth and its arithmetic. These are no predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantstudy.config.workloads import Workload
from quantstudy.hardware import Machine
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.layers import quantized_linears
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme

_CHOSEN_EXPERTS = ("num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts")


@dataclass(frozen=True)
class Limits:
    """One variant at one workload. Attention's arithmetic, communication and all overheads count as nothing."""

    scheme: Scheme
    mode: str
    workload: Workload
    machine: Machine

    @property
    def least_tpot_ms(self) -> float:
        """With as many requests running as the workload sends and the KV cache holds. At a rate, with one."""
        return 1000 * self._step_seconds(1 if self.workload.rate else self._running(self.workload.concurrency))

    @property
    def most_tokens_per_second(self) -> float:
        """Of output, with the workload's concurrency or, at a rate, with a full KV cache."""
        workload = self.workload
        running = self._running(math.inf if workload.rate else workload.concurrency)
        by_steps = running / self._step_seconds(running) * self.scheme.settings.pipeline_parallel
        seconds_each = self._arithmetic_seconds(self._new_prompt_tokens + workload.mean_output_tokens)
        return min(by_steps, workload.mean_output_tokens / seconds_each * self.scheme.settings.pipeline_parallel)

    def out_of_reach(self) -> Iterator[str]:
        """Notes on the aims that even these limits miss."""
        workload = self.workload
        slo = workload.slo
        alone = {
            "TPOT": (slo and slo.tpot_ms, self._step_seconds(1)),
            "TTFT": (slo and slo.ttft_ms, self._arithmetic_seconds(self._new_prompt_tokens)),
        }
        for name, (most_ms, seconds) in alone.items():
            if most_ms and 1000 * seconds > most_ms:
                limit = f"a {name} of {1000 * seconds:.3g} ms"
                yield f"the SLO of `{workload.name}` is out of reach: this card's limit is {limit}"
        most_rate = self.most_tokens_per_second / workload.mean_output_tokens
        if workload.rate and workload.rate > most_rate:
            yield f"the rate of `{workload.name}` is out of one server's reach: its limit is {most_rate:.3g} requests/s"

    @property
    def _new_prompt_tokens(self) -> float:
        workload = self.workload
        if workload.prompts or (workload.trace and workload.prefix_cache):
            return 1  # they may be short, or mostly cached
        return workload.mean_input_tokens - workload.prefix_tokens

    def _running(self, sent: float) -> float:
        footprint = memory.footprint(self.scheme)
        cache = memory.gpu_cache_bytes(self.scheme, self.mode, self.machine)
        return max(1, min(sent, footprint.requests_in(cache, math.ceil(self._own_context))))

    @property
    def _own_context(self) -> float:
        """The tokens that a request shares with no other, halfway through its answer."""
        return self._new_prompt_tokens + self.workload.mean_output_tokens / 2

    def _step_seconds(self, running: float) -> float:
        """One token for each running request: every weight is read once, and each request's keys and values."""
        card = self.machine.card
        assert card
        server = self.scheme.settings
        footprint = memory.footprint(self.scheme)
        cache_bytes = running * self._own_context * footprint.kv_bytes_per_token * server.pipeline_parallel
        read_bytes = self._weight_bytes_read() / server.tensor_parallel + cache_bytes
        return max(read_bytes / (card.gigabytes_per_second * 1e9), self._arithmetic_seconds(running))

    def _weight_bytes_read(self) -> float:
        """Without the towers, the table of input embeddings, and the experts that a token does not choose."""
        shape = self.scheme.source.shape
        value_bytes = memory.unquantized_bytes(self.scheme) / shape.parameters
        unread = shape.tower_parameters + shape.embedding_parameters - shape.vocabulary * shape.hidden_size
        linear_parameters = sum(linear.parameters for linear in shape.linears)
        linear_bytes = memory.weight_bytes(self.scheme) - (shape.parameters - linear_parameters) * value_bytes
        idle_bytes = linear_bytes * (1 - self._active_parameters() / linear_parameters)
        return memory.weight_bytes(self.scheme) - unread * value_bytes - idle_bytes

    def _active_parameters(self) -> float:
        config = self.scheme.source.config | (self.scheme.source.config.get("text_config") or {})
        chosen = next((config[name] for name in _CHOSEN_EXPERTS if isinstance(config.get(name), int)), 1)
        return sum(
            linear.inputs
            * linear.outputs
            * (min(linear.count, chosen * len(linear.names)) if linear.is_expert else linear.count)
            for linear in self.scheme.source.shape.linears
        )

    def _arithmetic_seconds(self, tokens: float) -> float:
        card = self.machine.card
        assert card
        method = method_of(self.scheme.weights)
        may_quantize_activations = quantized_linears(self.scheme) and (not method or method.quantizes_activations)
        bits = (self.scheme.weights.stored_bits or 4) if may_quantize_activations else 16
        teraflops = max(peak for width, peak in card.teraflops.items() if width >= min(16, int(bits)))
        return 2 * self._active_parameters() * tokens / (teraflops * 1e12 * self.scheme.settings.tensor_parallel)
