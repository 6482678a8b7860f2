"""From the arguments of an op's function to its results, through PyTorch's autograd."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pullback._registry import OPS, Field, Op
from pullback.torch import _eager, _traced
from pullback.torch._eager import Call, Tensors

_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16"}


class PullbackOp(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Its arguments are the inputs, then `_eager` or `_traced`, the call, its `forward`, and a list for the outputs' names."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *_, runner, call, finish, names = arguments
        outputs, saved, shapes = finish()
        names += outputs
        ctx.record = runner, call, shapes, tuple(saved), names
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*(outputs[name] for name in call.op.in_place))
        ctx.mark_non_differentiable(
            *(
                x
                for name, x in outputs.items()
                if _field(name) in call.op.constant_outputs
            )
        )
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        runner, call, shapes, saved, outputs = ctx.record
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"backward: {call.op.name} has no higher derivatives, so create_graph must be False"
            )
        gradients = runner.vjp(
            call,
            shapes,
            dict(zip(saved, ctx.saved_tensors)),
            {n: _readable(x) for n, x in zip(outputs, cotangents) if x is not None},
        )
        return *map(gradients.get, call.inputs), None, None, None, None


def _readable(cotangent: Tensor) -> Tensor:
    """A sparse one comes from an embedding or a gather with sparse gradients."""
    is_strided = cotangent.layout is torch.strided
    return cotangent.resolve_neg() if is_strided else cotangent.to_dense()


def _field(name: str) -> str:
    return name.partition(".")[0]


def _plain(value: Any) -> Any:
    """An attribute as JSON can hold it. One of the wrong type goes on as text, for the library to refuse."""
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return _DTYPE_NAMES.get(value, str(value).removeprefix("torch."))
    if isinstance(value, torch.SymBool):
        return bool(value)
    if isinstance(value, (numbers.Integral, torch.SymInt)):
        return int(value)
    if isinstance(value, (numbers.Real, torch.SymFloat)):
        number = float(value)
        return number if math.isfinite(number) else str(number)
    kind = type(value)
    return f"<{kind.__module__}.{kind.__name__}>".replace("builtins.", "")


def _named(op: Op, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Field, Any]]:
    for field, value in zip(op.inputs, arguments):
        if value is None:
            continue
        if not field.list:
            yield field.name, field, value
        elif isinstance(value, (list, tuple)):
            yield from ((f"{field.name}.{i}", field, x) for i, x in enumerate(value))
        else:
            raise TypeError(
                f"{op.name}: {field.name} must be a list of tensors, got {type(value).__name__}"
            )


def _refuse_to_overwrite(op: Op, name: str, field: Field, x: Tensor) -> None:
    """Autograd would object too, but only once the values were lost."""
    if field.mutated or (x if x._base is None else x._base).is_leaf:
        raise RuntimeError(
            f"{op.name}: cannot overwrite {name}, which requires a gradient\n"
            "  pass a copy, or call it under torch.no_grad()"
        )


def _result(op: Op, field: Field, arguments: tuple[Any, ...], outputs: Tensors) -> Any:
    if field.list:
        return [x for name, x in outputs.items() if _field(name) == field.name]
    if (
        field.in_place_of
    ):  # the argument itself, of which the op may have had a detached alias
        return arguments[[f.name for f in op.inputs].index(field.in_place_of)]
    return outputs[field.name]


def _run(op_name: str, arguments: tuple[Any, ...], attrs: dict[str, Any]) -> list[Any]:
    """One result for each of the op's outputs. `arguments` has one entry for each of its inputs."""
    op = OPS[op_name]
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise RuntimeError(f"{op.name}: torch.func and forward mode are not supported")
    inputs: Tensors = {}
    wanted, written = [], []
    records = torch.is_grad_enabled()
    is_traced = torch._C._len_torch_dispatch_stack() > 0
    for name, field, x in _named(op, arguments):
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{op.name}: {name} must be a tensor, got {type(x).__name__}"
            )
        if x.layout is not torch.strided or x.is_nested:
            kind = "a nested one" if x.is_nested else x.layout
            raise ValueError(f"{op.name}: {name} must be a strided tensor, got {kind}")
        is_traced = is_traced or type(x) not in _PLAIN or x.is_meta
        if field.mutated or name in op.in_place.values():
            written.append(name)
            if records and x.requires_grad:
                _refuse_to_overwrite(op, name, field, x)
        elif x.is_neg():
            x = x.resolve_neg()
        if x.requires_grad:
            if records and op.differentiable and field.differentiable:
                wanted.append(name)
            else:
                x = x.detach()
        inputs[name] = x

    text = json.dumps({name: _plain(value) for name, value in attrs.items()})
    call = Call(op, text, tuple(inputs), tuple(wanted), tuple(written))
    runner = _traced if is_traced else _eager
    finish = runner.forward(call, inputs)
    if wanted:
        names: list[str] = []
        results = PullbackOp.apply(*inputs.values(), runner, call, finish, names)  # type: ignore[no-untyped-call, unused-ignore]
        outputs = dict(zip(names, results))
    else:
        outputs = finish()[0]
    if not is_traced:
        for name in written:
            if not (wanted and name in op.in_place.values()):
                torch.autograd.graph.increment_version(inputs[name])

    return [_result(op, field, arguments, outputs) for field in op.outputs]


# torch.compile does not read this code, but leaves the call to the tracer below it, which makes it on fake tensors.
run = torch.compiler.disable(_run)  # type: ignore[no-untyped-call, unused-ignore]
torch.compiler.allow_in_graph(run)  # type: ignore[no-untyped-call, unused-ignore]
