"""Every op of this package as a function of PyTorch tensors, for autograd and torch.compile."""

import torch as _torch  # before the extension, which then shares its cuBLASLt

from .. import _native
from ._ops import *


def why_no_cuda() -> str:
    """Why the ops cannot run on a GPU, or "" if they can."""
    if reason := _native.why_no_cuda():
        return reason
    return "" if _torch.cuda.is_available() else "PyTorch has no GPU"


def synchronize() -> None:
    """Waits for the current stream, and raises the first fault that a kernel found, such as a bad index."""
    if not why_no_cuda():
        _native.synchronize(_torch.cuda.current_stream().cuda_stream)


def set_option(name: str, value: int) -> None:
    """Sets "deterministic", "tf32", "debug" or "cpu_threads" for all of this package's ops."""
    _native.set_option(name, value)


def get_option(name: str) -> int:
    """Reads what `set_option` sets."""
    return _native.get_option(name)
