"""An op's shape rule on fake tensors, whose sizes may be symbols."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from ._eager import DTYPES, Call, Tensors, kind_of, to_device

if TYPE_CHECKING:
    from .._native import Shapes


def _example(size: Any) -> int:
    """The value that a size has in the call being traced, read without a guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    if hint is None:
        raise ValueError(f"pullback cannot trace the data-dependent size {size}")
    return int(hint)


def infer(
    call: Call, inputs: Tensors, moved: dict[int, int] | None = None
) -> tuple[Shapes, Shapes]:
    """The outputs and the saved tensors. `moved` gives other values to symbolic sizes, by their example values."""

    def value(size: Any) -> int:
        example = _example(size)
        is_symbol = isinstance(size, torch.SymInt)
        return moved.get(example, example) if moved and is_symbol else example

    arguments = [
        (name, name in call.wanted, *kind_of(call, name, x), tuple(map(value, x.shape)))
        for name, x in inputs.items()
    ]
    return _native.infer(call.op.name, call.attrs, arguments)


def fake_outputs(call: Call, inputs: Tensors) -> Tensors:
    """Empty outputs. The rule takes only numbers, so its dependence on each symbol is measured.

    A symbol stays one if every output size is an affine function of it, from small values to huge ones. Otherwise it is
    fixed, and another value recompiles. The compiler checks the sizes again as its code runs.
    """
    on_meta = [name for name, x in inputs.items() if x.is_meta]
    if 0 < len(on_meta) < len(inputs):
        raise ValueError(f"{call.op.name}: {on_meta[0]} is on meta, but others are not")
    outputs = infer(call, inputs)[0]
    base = [size for result in outputs.values() for size in result[2]]

    symbols: dict[int, Any] = {}
    for tensor in inputs.values():
        for size in tensor.shape:
            if isinstance(size, torch.SymInt):
                bool(size == symbols.setdefault(_example(size), size))  # a guard

    def sizes_at(moved: dict[int, int]) -> list[int] | None:
        try:
            results = infer(call, inputs, moved)[0]
        except ValueError:
            return None
        return [size for result in results.values() for size in result[2]]

    def predicted(slopes: dict[int, list[int]], at: dict[int, Any]) -> list[Any]:
        return [
            sum((s[i] * (at[x] - x) for x, s in slopes.items() if s[i]), size)
            for i, size in enumerate(base)
        ]

    slopes: dict[int, list[int]] = {}
    for x in symbols:
        nudged = sizes_at({x: x + 1})
        if nudged is None or len(nudged) != len(base):
            continue
        slope = {x: [after - before for after, before in zip(nudged, base)]}
        others = {y: y + 1 for y in slopes}
        trials = [{x: 2}, {x: 2 * x + 1}, {x: x + 2**20}]
        if all(
            sizes_at(others | trial) == predicted(slopes | slope, others | trial)
            for trial in trials
        ):
            slopes |= slope
    for x in symbols.keys() - slopes.keys():
        int(symbols[x])  # which makes the tracer guard on it

    sizes = iter(predicted(slopes, symbols))
    return {
        name: torch.empty(
            [next(sizes) for _ in shape],
            dtype=DTYPES[dtype],
            device="meta" if on_meta else to_device(device),
        )
        for name, (dtype, device, shape) in outputs.items()
    }
