"""What one device of a server holds: its share of the weights, and the blocks of its cache."""

import math

from pydantic import BaseModel


def dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def kv_value_bytes(kv_cache_dtype: str, dtype: str) -> int:
    return 1 if kv_cache_dtype.startswith(("fp8", "int8")) else dtype_bytes(dtype)


class CacheGroup(BaseModel):
    """Layers that take blocks together."""

    block_tokens: int
    spare_blocks: int = 0  # a window may begin in the middle of a block
    most_blocks: int | None = None  # for a sliding window or a recurrent state
    is_recurrent: bool = False

    def blocks_for(self, tokens: int) -> int:
        blocks = math.ceil(tokens / self.block_tokens) + self.spare_blocks
        return min(blocks, self.most_blocks or blocks)


class Footprint(BaseModel):
    """The cache holds keys and values and any recurrent state, in blocks of one size that all the groups draw on."""

    parameters: int  # on the device
    block_bytes: int
    groups: list[CacheGroup]
    kv_layers: int
    kv_bytes_per_token: int  # of the layers that attend to the whole context
    kv_cache_dtype: str
    memory_share: float = 0.9  # of a GPU, that the server may fill. Runs that do not store it passed this value
    step_tokens: int  # the most that one step of the engine takes in
    most_requests: int
    draft_bytes: int = 0
    lora_ranks: int = 0  # of all its slots together
    allows_whole_graphs: bool = True  # its attention can be captured in a CUDA graph

    @property
    def has_recurrent_state(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    def request_bytes(self, tokens: int) -> int:
        return self.block_bytes * sum(group.blocks_for(tokens) for group in self.groups)

    def blocks_in(self, cache_bytes: float) -> int:
        return max(0, int(cache_bytes // self.block_bytes))

    def requests_in(self, cache_bytes: float, tokens: int) -> float:
        """How many requests of this length a cache holds at once, as vLLM counts them."""
        return self.blocks_in(cache_bytes) * self.block_bytes / self.request_bytes(tokens)
