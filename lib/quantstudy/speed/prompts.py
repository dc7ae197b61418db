"""Prompts of exact length. They are token ids, because text would tokenize to other lengths."""

import zlib

import numpy as np

from quantstudy.study.parameters import Workload

WARM_UP = -1


def draw_prompts(workload: Workload, vocabulary: int, seed: int, round: int) -> list[list[int]]:
    """The same for every variant in a round, and new in each round."""
    generator = np.random.default_rng([seed, zlib.crc32(workload.name.encode()), round - WARM_UP])
    # Special and padding tokens sit at either end of a vocabulary.
    shape = (workload.requests_per_block, workload.input_tokens)
    return generator.integers(vocabulary // 10, vocabulary * 9 // 10, shape).tolist()
