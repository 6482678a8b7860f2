from collections.abc import Callable
from typing import Any, NewType, Protocol, TypeAlias

from torch import Tensor

class _Memory(Protocol):
    def data_ptr(self) -> int: ...

# DLPack's (code, bits) of a dtype, or (type, id) of a device.
Pair: TypeAlias = tuple[int, int]
Sizes: TypeAlias = tuple[int, ...]
# By name: (dtype, device, shape).
Shapes: TypeAlias = dict[str, tuple[Pair, Pair, Sizes]]
_Tensors: TypeAlias = dict[str, Tensor]
# What a VJP must know of its forward's inputs. It holds no tensor.
Inputs = NewType("Inputs", object)

def connect(
    tensor: type,
    parameter: type,
    enter: Callable[[str, int], tuple[Callable[[int], _Memory], int]],
    make: Callable[[Any, int, Pair, Pair, Sizes, Sizes], Tensor],
    /,
) -> None:
    """Must come before the next four. `torch/_eager.py` explains the two functions."""

def summarize(*values: object) -> tuple[bytes | None, list[Tensor]]:
    """A key for the values, and the tensors among them. A tensor counts by its dtype, device and `requires_grad`.

    There is no key unless each is None, a bool, int, float or str, an ordinary tensor, or a list or tuple of those.
    """

def infer(
    op: str, attrs: str, inputs: list[tuple[str, bool, Pair, Pair, Sizes]], /
) -> tuple[Shapes, Shapes]:
    """The outputs and the saved tensors, from each input's name, wish for a gradient, dtype, device and shape."""

def forward(
    op: str,
    attrs: str,
    names: tuple[str, ...],
    wanted: tuple[str, ...],
    tensors: list[Tensor],
    /,
) -> tuple[_Tensors, _Tensors, Inputs]: ...
def vjp(
    op: str, attrs: str, inputs: Inputs, saved: _Tensors, cotangents: _Tensors, /
) -> _Tensors: ...
def describe_ops() -> list[str]: ...
def why_no_cuda() -> str: ...
def synchronize(stream: int, /) -> None: ...
def set_option(name: str, value: int, /) -> None: ...
def get_option(name: str, /) -> int: ...
