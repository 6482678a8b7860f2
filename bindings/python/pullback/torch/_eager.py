"""Runs the library on PyTorch's memory and stream, below autograd."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .. import _native
from .._registry import Op

if TYPE_CHECKING:
    from .._native import Inputs, Pair, Sizes

Tensors = dict[str, Tensor]

# As DLPack numbers them.
CPU, CUDA = 1, 2
# The library does not compute in all of these, and says so itself.
CODES = {
    torch.int8: (0, 8),
    torch.int16: (0, 16),
    torch.int32: (0, 32),
    torch.int64: (0, 64),
    torch.uint8: (1, 8),
    torch.float16: (2, 16),
    torch.float32: (2, 32),
    torch.float64: (2, 64),
    torch.bfloat16: (4, 16),
    torch.bool: (6, 8),
}
DTYPES = {code: dtype for dtype, code in CODES.items()}


class Call(NamedTuple):
    """A use of an op, without its tensors. Items of a list are named "parts.0" and so on."""

    op: Op
    attrs: str  # as JSON
    inputs: tuple[str, ...]
    wanted: tuple[str, ...]  # the inputs that want a gradient
    written: tuple[str, ...]  # and those that the op overwrites


@cache
def to_device(device: Pair) -> torch.device:
    return torch.device("cpu") if device[0] == CPU else torch.device("cuda", device[1])


def kind_of(call: Call, name: str, tensor: Tensor) -> tuple[Pair, Pair]:
    """The dtype and the device, as DLPack numbers them."""
    dtype = CODES.get(tensor.dtype)
    if dtype is None:
        raise ValueError(f"{call.op.name}: {name} has the unsupported {tensor.dtype}")
    if tensor.is_cuda:
        return dtype, (CUDA, tensor.get_device())
    if tensor.is_cpu or tensor.is_meta:
        return dtype, (CPU, 0)
    raise ValueError(
        f"{call.op.name}: {name} must be on cpu or cuda, but is on {tensor.device}"
    )


@cache
def _allocator(gpu: int) -> Callable[[int], torch.UntypedStorage]:
    device = to_device((CPU, 0) if gpu < 0 else (CUDA, gpu))
    return partial(torch.UntypedStorage, device=device)


_deterministic = False


def _enter(attrs: str, gpu: int) -> tuple[Callable[[int], torch.UntypedStorage], int]:
    """The allocator and the stream for a step whose tensors are on this GPU, or all on the CPU if it is -1."""
    global _deterministic
    if torch.are_deterministic_algorithms_enabled() != _deterministic:
        _deterministic = not _deterministic
        _native.set_option("deterministic", _deterministic)
    if gpu < 0 and '"device": "cuda"' in attrs and torch.cuda.is_available():
        gpu = torch.cuda.current_device()
    # torch.cuda.current_stream() builds an object, in several microseconds.
    return _allocator(gpu), 0 if gpu < 0 else torch._C._cuda_getCurrentRawStream(gpu)


def _make(
    owner: Any, offset: int, code: Pair, place: Pair, shape: Sizes, strides: Sizes
) -> Tensor:
    """A result that starts `offset` bytes into a storage or a tensor.

    Its owner may also be None, if it is empty, or a DLPack capsule, if the memory is the library's.
    """
    dtype, device = DTYPES[code], to_device(place)
    if type(owner) is not torch.UntypedStorage:
        if owner is None:
            return torch.empty(shape, dtype=dtype, device=device)
        if not isinstance(owner, Tensor):
            return from_dlpack(owner)
        offset += int(owner.storage_offset()) * owner.itemsize
        if owner.dtype == dtype:
            # Its history is the op's to give.
            with torch.no_grad() if owner.requires_grad else nullcontext():
                return owner.as_strided(shape, strides, offset // dtype.itemsize)
        owner = owner.untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=device)
    return tensor.set_(owner, offset // dtype.itemsize, shape, strides)


_native.connect(Tensor, torch.nn.Parameter, _enter, _make)


def forward(call: Call, tensors: list[Tensor]) -> tuple[Tensors, Tensors, Inputs]:
    """The outputs, the tensors that the VJP reads, and what it must know of the inputs."""
    op, attrs, names, wanted, written = call
    results = _native.forward(op.name, attrs, names, wanted, tensors)
    if written:
        for output, name in op.in_place.items():
            results[0][output] = tensors[names.index(name)]
    return results


def vjp(call: Call, inputs: Inputs, saved: Tensors, cotangents: Tensors) -> Tensors:
    """The wanted gradients, each in its input's dtype or a wider one."""
    return _native.vjp(call.op.name, call.attrs, inputs, saved, cotangents)
