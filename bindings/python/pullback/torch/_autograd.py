"""From the arguments of an op's function to its results, through PyTorch's autograd."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from .. import _native
from .._registry import OPS, Field, Op
from . import _eager, _traced
from ._eager import Call, Tensors

_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16"}


class _Plan(NamedTuple):
    """All that `run` decides before it has the tensors' sizes."""

    call: Call
    constants: list[int]  # the inputs that require a gradient and get none
    is_traced: bool


_MOST_PLANS = 1024  # an attribute may change with every call
_plans: dict[bytes | None, _Plan] = {}


class PullbackAlias(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """The same memory, version counters and histories, in tensors whose histories no in-place op can change."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        return cotangents


class _Held:
    """The inputs that only higher derivatives read.

    `save_for_backward` would forbid a first-order program to overwrite them, or to make them in inference mode. They
    are aliases, since after `x += op(x)` the op's node would own x, and x the node.
    """

    def __init__(self, call: Call, inputs: Tensors) -> None:
        self.op = call.op.name
        self.inference = [name for name, x in inputs.items() if x.is_inference()]
        usable = {n: x for n, x in inputs.items() if n not in self.inference}
        self.tensors = {
            n: x.detach() for n, x in usable.items() if n not in call.wanted
        }
        if wanted := {n: x for n, x in usable.items() if n in call.wanted}:
            self.tensors.update(zip(wanted, _alias(*wanted.values())))
        self.versions = {name: x._version for name, x in self.tensors.items()}

    def release(self) -> Tensors:
        tensors, self.tensors = self.tensors, {}
        return tensors

    def checked(self) -> Tensors:
        faults = [(name, "was made in inference mode") for name in self.inference]
        for name, x in self.tensors.items():
            if x._version != self.versions[name]:
                faults.append((name, "has been modified by an inplace operation"))
        if faults:
            name, fault = faults[0]
            raise RuntimeError(
                f"backward: with create_graph, {self.op} needs {name}, which {fault}\n"
                "  pass the op a clone"
            )
        return self.tensors


def _hold(call: Call, tensors: list[Tensor], saved: Tensors) -> _Held | None:
    """A VJP depends on the inputs that it does not read only through the outputs and aux that it does."""
    if all(name in call.inputs for name in saved):
        return None
    unsaved = {name: x for name, x in zip(call.inputs, tensors) if name not in saved}
    return _Held(call, unsaved) if unsaved else None


class PullbackOp(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Its arguments are the inputs, then a tuple: the call, its results unless it is traced, any `_Held`, and a list for the outputs' names."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        call, results, held, names = arguments[-1]
        outputs, saved, shapes = results or _traced.forward(call, list(arguments[:-1]))
        names += outputs
        if results:
            # Not the library's copies or aliases, which have no history for a higher derivative to follow.
            for name in saved:
                if name in call.wanted:
                    saved[name] = arguments[call.inputs.index(name)]
                elif name in outputs:
                    saved[name] = outputs[name]
        # Checkpointing and offloading must be able to free these too. With hooks, autograd checks no versions.
        if held and torch._C._autograd._top_saved_tensors_default_hooks(False):
            saved |= held.release()
        runner = _eager if results else _traced
        ctx.record = runner, call, shapes, tuple(saved), held, names
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        if call.written:
            ctx.mark_dirty(*(outputs[name] for name in call.op.in_place))
        if constants := call.op.constant_outputs:
            ctx.mark_non_differentiable(
                *(x for name, x in outputs.items() if _field(name) in constants)
            )
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        runner, call, shapes, saved, held, outputs = ctx.record
        tensors = dict(zip(saved, ctx.saved_tensors))
        given = {n: _readable(x) for n, x in zip(outputs, cotangents) if x is not None}
        if not torch.is_grad_enabled():
            gradients = runner.vjp(call, shapes, tensors, given)
        elif runner is _eager:
            tensors |= held.checked() if held else {}
            tensors |= {f"1:{name}": x for name, x in given.items()}
            gradients = _recorded_vjp(call, shapes, 1, tensors)
        else:
            raise RuntimeError(
                f"backward: {call.op.name} was traced, so create_graph must be False"
            )
        if held and not torch._C._autograd._get_current_graph_task_keep_graph():
            held.release()
        return *map(gradients.get, call.inputs), None


class PullbackVjp(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """A VJP of any order, as a function of the saved tensors and the cotangents, which are named as in the C API."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, (call, shapes, order, names, results) = arguments
        named = list(zip(names, tensors))
        gradients = _eager.vjp(
            call,
            shapes,
            {name: x for name, x in named if ":" not in name},
            {name.removeprefix("1:"): x for name, x in named if ":" in name},
        )
        results += gradients
        ctx.record = call, shapes, order, names, results
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        # Several may be one tensor, and each needs a history of its own.
        return tuple(x.detach() for x in gradients.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        call, shapes, order, names, results = ctx.record
        given = {
            f"{order + 1}:{name}": _readable(x)
            for name, x in zip(results, cotangents)
            if x is not None
        }
        tensors = dict(zip(names, ctx.saved_tensors)) | given
        gradients = _recorded_vjp(call, shapes, order + 1, tensors) if given else {}
        return *map(gradients.get, names), None


def _recorded_vjp(call: Call, shapes: Any, order: int, tensors: Tensors) -> Tensors:
    results: list[str] = []
    record = call, shapes, order, tuple(tensors), results
    values = PullbackVjp.apply(*tensors.values(), record)  # type: ignore[no-untyped-call, unused-ignore]
    return dict(zip(results, values))


# Function.apply adds only what torch.func needs.
_apply: Any = super(torch.autograd.Function, PullbackOp).apply  # type: ignore[misc, unused-ignore]
_alias: Any = super(torch.autograd.Function, PullbackAlias).apply  # type: ignore[misc, unused-ignore]


def _readable(cotangent: Tensor) -> Tensor:
    """A sparse one comes from an embedding or a gather with sparse gradients."""
    if cotangent.layout is not torch.strided:
        return cotangent.to_dense()
    return cotangent.resolve_neg() if cotangent.is_neg() else cotangent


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


def _prepare(
    op: Op, arguments: tuple[Any, ...], attrs: tuple[Any, ...], records: bool
) -> tuple[_Plan, list[Tensor]]:
    """Checks the arguments, and gives the tensors among them."""
    inputs: Tensors = {}
    wanted, written, constants = [], [], []
    for name, field, x in _named(op, arguments):
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{op.name}: {name} must be a tensor, got {type(x).__name__}"
            )
        if x.layout is not torch.strided or x.is_nested:
            kind = "a nested one" if x.is_nested else x.layout
            raise ValueError(f"{op.name}: {name} must be a strided tensor, got {kind}")
        if field.mutated or name in op.in_place.values():
            written.append(name)
            if records and x.requires_grad:
                _refuse_to_overwrite(op, name, field, x)
        elif x.is_neg():
            x = x.resolve_neg()
        if x.requires_grad:
            if records and field.frozen:
                raise RuntimeError(
                    f"{op.name}: {name} requires a gradient, but this op computes none for it\n"
                    f"  pass {field.name}.detach()"
                )
            if records and op.differentiable and field.differentiable:
                wanted.append(name)
            else:
                constants.append(len(inputs))
        inputs[name] = x

    text = json.dumps({attr.name: _plain(x) for attr, x in zip(op.attrs, attrs)})
    call = Call(op, text, tuple(inputs), tuple(wanted), tuple(written))
    for name, x in inputs.items():
        _eager.kind_of(call, name, x)
    is_traced = any(type(x) not in _PLAIN or x.is_meta for x in inputs.values())
    return _Plan(call, constants, is_traced), list(inputs.values())


def run(name: str, arguments: tuple[Any, ...], attrs: tuple[Any, ...]) -> Sequence[Any]:
    """One result for each of the op's outputs, from one value for each of its inputs and attributes.

    The GPU may be waiting, so a call like an earlier one reaches its kernels first, and keeps the books afterwards.
    """
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise RuntimeError(f"{name}: torch.func and forward mode are not supported")
    records = torch.is_grad_enabled()
    key, tensors = _native.summarize(name, records, arguments, attrs)
    plan = _plans.get(key)
    if plan is None:
        found = len(tensors)
        plan, tensors = _prepare(OPS[name], arguments, attrs, records)
        # The key does not say whether an input may be overwritten, or what a tensor among the attributes is.
        if key and not plan.call.written and found == len(tensors):
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = plan
    call, constants, is_traced = plan
    for i in constants:
        tensors[i] = tensors[i].detach()
    is_traced = is_traced or torch._C._len_torch_dispatch_stack() > 0
    results = None if is_traced else _eager.forward(call, tensors)

    op = call.op
    if call.wanted:
        names: list[str] = []
        held = (
            _hold(call, tensors, results[1]) if results and op.composes_higher else None
        )
        values = _apply(*tensors, (call, results, held, names))
        outputs = dict(zip(names, values))
    else:
        outputs = (results or _traced.forward(call, tensors))[0]
    if not is_traced:
        for target in call.written:
            if not (call.wanted and target in op.in_place.values()):
                written = tensors[call.inputs.index(target)]
                torch.autograd.graph.increment_version(written)
    if op.has_plain_outputs:
        return tuple(outputs.values())
    return [_result(op, field, arguments, outputs) for field in op.outputs]


# torch.compile does not read this code, but leaves the call to the tracer below it, which makes it on fake tensors.
# The strategy is torch.compiler.disable without the cost of its wrapper.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    run.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)
torch.compiler.allow_in_graph(run)  # type: ignore[no-untyped-call, unused-ignore]
