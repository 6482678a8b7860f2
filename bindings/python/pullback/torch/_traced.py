"""The forward and the VJP of every op as two PyTorch operators, for torch.compile and other tracers.

Such operators neither overwrite nor alias their inputs, and a tracer must know the size of all that they return. What
a kernel keeps for its VJP is its own choice, so that travels on the storage of a one-byte `state`, and goes with it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._registry import OPS
from . import _eager, _shapes
from ._eager import CODES, DTYPES, Call, Tensors

# What a tracer must know of the inputs whose gradients the VJP returns.
Inputs = list[tuple[torch.Size, torch.dtype]]

# Each package that is built from these files has operators of its own.
_PACKAGE = __name__.removesuffix(".torch._traced").replace(".", "_")
_operators = getattr(torch.ops, _PACKAGE)

for _name, _schema in (
    ("forward", "(str call, Tensor[] inputs) -> Tensor[]"),
    ("vjp", "(str call, Tensor state, Tensor[] given, SymInt[] sizes) -> Tensor[]"),
):
    # The compiler's own CUDA graphs must account for all memory, and cannot see the state's.
    torch.library.define(
        f"{_PACKAGE}::{_name}", _schema, tags=[torch.Tag.cudagraph_unsafe]
    )


def _encode(call: Call, *more: Any) -> str:
    return json.dumps([call.op.name, *call[1:], *more])


@cache
def _decode(text: str) -> tuple[Call, list[Any]]:
    op, attrs, inputs, wanted, written, *more = json.loads(text)
    return Call(OPS[op], attrs, tuple(inputs), tuple(wanted), tuple(written)), more


def _unaliased(results: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """The results as the fakes promise them: dense, and each alone on its storage."""
    taken = {x.untyped_storage().data_ptr() for x in others}
    made = []
    for x in results:
        address = x.untyped_storage().data_ptr()
        if address in taken or x.storage_offset() != 0 or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
        taken.add(address)
        made.append(x)
    return made


def _new_state(inputs: Sequence[Tensor]) -> Tensor:
    return inputs[0].new_empty(1, dtype=torch.uint8)


def _forward(text: str, tensors: list[Tensor]) -> list[Tensor]:
    """Returns the outputs, the new values of the inputs that the op writes, and the state if a VJP may follow."""
    call, _ = _decode(text)
    given = dict(zip(call.inputs, tensors))
    inputs = given | {name: given[name].clone() for name in call.written}
    outputs, saved, shapes = _eager.forward(call, list(inputs.values()))
    fresh = {name: x for name, x in outputs.items() if name not in call.op.in_place}
    results = _unaliased([*fresh.values(), *(inputs[x] for x in call.written)], tensors)
    if not call.wanted:
        return results

    # The compiler reuses the memory of the tensors that it knows, so those are handed to the VJP, or copied.
    known = given | outputs
    hidden = {}
    addresses = {x.untyped_storage().data_ptr() for x in (*tensors, *results)}
    for name, x in saved.items():
        is_visible = x.untyped_storage().data_ptr() in addresses
        if not is_visible or name not in known:
            hidden[name] = x.clone() if is_visible else x.detach()
    state = _new_state(tensors)
    vars(state.untyped_storage())["pullback"] = shapes, hidden
    return [*results, state]


def _fake_forward(text: str, tensors: list[Tensor]) -> list[Tensor]:
    call, _ = _decode(text)
    inputs = dict(zip(call.inputs, tensors))
    outputs = _shapes.fake_outputs(call, inputs)
    results = [x for name, x in outputs.items() if name not in call.op.in_place]
    results += [inputs[name].new_empty(inputs[name].shape) for name in call.written]
    return [*results, _new_state(tensors)] if call.wanted else results


def _vjp(text: str, state: Tensor, given: list[Tensor], _: list[int]) -> list[Tensor]:
    call, (saved, outputs, kinds) = _decode(text)
    kept = vars(state.untyped_storage()).get("pullback")
    if kept is None:
        raise RuntimeError(
            f"backward: {call.op.name} has lost its state, which a saved-tensor hook must not copy in compiled code"
        )
    shapes, hidden = kept
    gradients = _eager.vjp(
        call,
        shapes,
        dict(zip(saved, given)) | hidden,
        dict(zip(outputs, given[len(saved) :])),
    )
    rounded = [
        gradients[name].to(DTYPES[code, bits])
        for name, (_rank, code, bits) in zip(call.wanted, kinds)
    ]
    return _unaliased(rounded, [*given, *hidden.values()])


def _fake_vjp(
    text: str, state: Tensor, _: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    rest = iter(sizes)
    return [
        state.new_empty([next(rest) for _axis in range(rank)], dtype=DTYPES[code, bits])
        for rank, code, bits in _decode(text)[1][-1]
    ]


for _name, _real, _fake in (
    ("forward", _forward, _fake_forward),
    ("vjp", _vjp, _fake_vjp),
):
    torch.library.impl(f"{_PACKAGE}::{_name}", "default", _real)
    torch.library.register_fake(f"{_PACKAGE}::{_name}", _fake)


def _refuse_backward(*_: Any) -> None:
    """Only a graph that was traced without its backward gets here."""
    raise RuntimeError("an exported graph has no gradients for pullback's ops")


torch.library.register_autograd(f"{_PACKAGE}::forward", _refuse_backward)


def forward(call: Call, tensors: list[Tensor]) -> tuple[Tensors, Tensors, Inputs]:
    """As `_eager.forward`, but it must run below autograd."""
    inputs = dict(zip(call.inputs, tensors))
    output_names, saved_names = _shapes.infer(call, inputs)
    results = iter(_operators.forward(_encode(call), tensors))
    in_place = call.op.in_place
    outputs = {
        name: inputs[in_place[name]] if name in in_place else next(results)
        for name in output_names
    }
    for name in call.written:
        inputs[name].copy_(next(results))
    known = inputs | outputs
    saved = {name: known[name] for name in saved_names if name in known}
    if call.wanted:
        saved[""] = next(results)
    return outputs, saved, [(inputs[x].shape, inputs[x].dtype) for x in call.wanted]


def vjp(call: Call, inputs: Inputs, saved: Tensors, cotangents: Tensors) -> Tensors:
    """As `_eager.vjp`."""
    state = saved.pop("")
    kinds = [(len(shape), *CODES[dtype]) for shape, dtype in inputs]
    gradients = _operators.vjp(
        _encode(call, list(saved), list(cotangents), kinds),
        state,
        [*saved.values(), *cotangents.values()],
        [size for shape, _ in inputs for size in shape],
    )
    return dict(zip(call.wanted, gradients))
