"""Scoring on a processor without AVX-512, where PyTorch multiplies 16-bit matrices some ten times slower than float32.

Its own kernel also sums in float32 and rounds at the end, so widening first changes only the order of the sums. Timed
requests never come here: they have to show what a deployment would get.
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch

_FEWEST_ROWS = 8  # with fewer, widening the weights costs more than it saves


def _working_dtype(rows: torch.Tensor) -> torch.dtype:
    is_narrow = rows.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_narrow and len(rows) >= _FEWEST_ROWS else rows.dtype


# With `out`, these reach PyTorch's kernels and not themselves.
def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    dtype = _working_dtype(left)
    out = left.new_empty(0, dtype=dtype)
    return torch.mm(left.to(dtype), right.to(dtype), out=out).to(left.dtype)


def _addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: float) -> torch.Tensor:
    dtype = _working_dtype(left)
    out = left.new_empty(0, dtype=dtype)
    return torch.addmm(bias.to(dtype), left.to(dtype), right.to(dtype), **factors, out=out).to(left.dtype)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Multiplies 16-bit matrices in float32 while it is open.

    It replaces the kernels themselves, which reaches the products inside other libraries' operators too.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        yield
