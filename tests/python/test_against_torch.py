"""Every op that PyTorch has too, against it: values, gradients and edge inputs."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pullback.torch as pb
import torch
import torch.nn.functional as F
from pullback._registry import OPS
from support import TestCase

NOT_IN_PYTORCH = {
    *("add_rms_norm", "gated_rms_norm", "l2_norm", "swiglu", "causal_conv1d"),
    *(
        "rope",
        "rope_",
        "split_rope",
        "gated_split_rope",
        "qkv_rope",
        "branch_rms_norm",
        "lora_linear",
        "stacked_linear",
    ),
    *("kda", "gated_kda", "kda_gate", "kda_qkv", "nsa", "nsa_select", "ttt"),
    *(
        "gated_attention",
        "mla_attention",
        "mla_kv_assemble",
        "mla_q_rope",
        "mla_q_rope_",
    ),
    *("nf4_quantize", "nf4_dequantize", "nf4_linear", "fake_quantize"),
}

N = -1  # in a shape: 3, or 0 for the edge input "empty"
SPECIAL = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
EDGES = "empty", "ties", *SPECIAL


@dataclass
class Input:
    """Floats from N(0, 1), or from `low` to `high`; or integers below `high`."""

    shape: tuple[int, ...]
    low: float = -math.inf
    high: float = math.inf
    dtype: torch.dtype | None = None
    constant: bool = False

    def draw(self, edge: str, dtype: torch.dtype) -> torch.Tensor:
        shape = [(0 if edge == "empty" else 3) if n == N else n for n in self.shape]
        if self.dtype:
            return torch.randint(int(self.low), int(self.high), shape).to(self.dtype)
        x = torch.randn(shape, dtype=torch.float64)
        if math.isfinite(self.low):
            x = self.low + (self.high - self.low) * torch.rand_like(x)
        if edge == "ties":  # also zeros, and the halves that rounding must settle
            x = ((2 * x).round() / 2).clamp(self.low, self.high)
        return x.to(dtype).requires_grad_(not self.constant)


def real(*shape):
    return Input(shape)


def positive(*shape, constant=False):
    return Input(shape, 0.5, 2, constant=constant)


def below(high, *shape, low=0, dtype=torch.int64):
    return Input(shape, low, high, dtype)


def whole(*shape):
    return below(5, *shape, low=-4)


@dataclass
class Row:
    """`reference` takes the inputs in order, and gives the op's first outputs.

    `differs` names the edge inputs at which the manual lists a difference.
    """

    op: str
    reference: Callable[..., Any]
    inputs: dict[str, Input | list[Input]]
    attrs: dict[str, Any] = field(default_factory=dict)
    differs: tuple[str, ...] = ()


def first_extreme(choose):
    return lambda x: choose(x.transpose(0, 1).flatten(1), 1)


def stable_topk(k, dim, largest):
    """torch.topk leaves the order of ties open."""

    def topk(x):
        index = x.sort(dim=dim, descending=largest, stable=True)[1].narrow(dim, 0, k)
        values = x.gather(dim, index)
        torch.testing.assert_close(values, x.topk(k, dim, largest)[0], equal_nan=True)
        return values, index

    return topk


def scatter_in_order(x, index, source):
    """One column at a time, so that an overwritten element gets no gradient."""
    for j in range(index.shape[1]):
        x = x.scatter(1, index[:, j : j + 1], source[:, j : j + 1])
    return x


def attention(q, k, v, bias=None, **options):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        o = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True, **options)
    return o.transpose(1, 2)


def batch_norm(x, weight, bias):
    mean, variance = x.new_zeros(4), x.new_zeros(4)
    y = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=1)
    count = x.numel() // 4
    return y, mean, variance * (count - 1) / count


def unary(op, reference=None, x=None):
    return Row(op, reference or getattr(torch, op), {"x": x or real(N, 37)})


def binary(op, reference, a=None, b=None, integers=True, differs=()):
    a, b = a or real(N, 1, 9), b or real(4, 9)
    yield Row(op, reference, {"a": a, "b": b}, {}, differs)
    number = torch.tensor(1.5)
    yield Row(op, lambda a: reference(a, number), {"a": a}, {"number": 1.5})
    if integers:
        yield Row(op, reference, {"a": whole(N, 9), "b": below(4, 9, low=1)})


def reduction(op, reference, integers=True, differs=(), **attrs):
    for axes, keep in ([1], False), ([0, 2], True), ([], False):
        for x in [real(N, 4, 5), whole(N, 4, 5)][: 1 + integers]:
            yield Row(
                op,
                lambda x, axes=axes, keep=keep: reference(
                    x, dim=axes or [0, 1, 2], keepdim=keep, **attrs
                ),
                {"x": x},
                {"axes": axes, "keep": keep, **attrs},
                () if axes == [1] else differs,
            )


def product(x, dim, keepdim):
    for axis in reversed(dim):
        x = x.prod(axis, keepdim)
    return x


def cross_entropy(reduction, smoothing, weighted):
    inputs = {"logits": real(N, 4, 7), "targets": below(7, N, 4)}
    if weighted:
        inputs["weight"] = positive(7, constant=True)
    attrs = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
    return Row(
        "cross_entropy",
        lambda z, t, w=None: F.cross_entropy(z.transpose(1, 2), t, w, **attrs),
        inputs,
        attrs,
        ("empty",) if reduction == "mean" else (),
    )


def interpolate(size, mode, align_corners):
    options = {"align_corners": align_corners} if mode == "bilinear" else {}
    return Row(
        "interpolate",
        lambda x: F.interpolate(x, size, mode=mode, **options),
        {"x": real(N, 2, 5, 6)},
        {"size": size, "mode": mode, **options},
    )


def same(op, reference, inputs, **attrs):
    """For a reference whose keywords are the op's attributes."""
    return Row(op, lambda *xs: reference(*xs, **attrs), inputs, attrs)


X, IMAGES = {"x": real(N, 4, 5)}, {"x": real(N, 4, 7, 8)}
AFFINE = {"weight": real(4), "bias": real(4)}
WINDOWS = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
SCATTERED = {"x": real(N, 5), "index": below(5, N, 7), "source": real(N, 7)}
HEADS = {"q": real(N, 5, 4, 8), "k": real(N, 5, 2, 8), "v": real(N, 5, 2, 6)}
PAIR = {"predictions": real(N, 9), "targets": real(N, 9)}

# fmt: off
TABLE = [
    *(unary(op) for op in ("abs", "cos", "erf", "exp", "expm1", "floor", "relu", "round")),
    *(unary(op) for op in ("sigmoid", "sign", "sin", "square", "tanh", "clone")),
    *(unary(op, x=Input((N, 37), 0, 3)) for op in ("log", "log1p", "rsqrt", "sqrt")),
    unary("gelu", F.gelu),
    unary("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    unary("silu", F.silu),
    unary("softplus", F.softplus),
    unary("softmax", lambda x: x.softmax(-1)),
    unary("log_softmax", lambda x: x.log_softmax(-1)),
    unary("stop_gradient", torch.detach),
    *binary("add", torch.add),
    *binary("subtract", torch.sub),
    *binary("multiply", torch.mul),
    *binary("divide", torch.div, integers=False),
    *binary("pow", torch.pow, a=Input((N, 1, 9), 0, 3), integers=False),
    *binary("remainder", torch.remainder),
    *binary("maximum", torch.maximum, differs=("nan",)),
    *binary("minimum", torch.minimum, differs=("nan",)),
    *(row for op in ("less", "less_equal", "greater", "greater_equal", "not_equal")
      for row in binary(op, getattr(torch, op))),
    *binary("equal", torch.eq),
    Row("where", torch.where, {"condition": below(2, N, 9, dtype=torch.bool), "a": real(9), "b": real(N, 1)}),
    # No element equals a bound, where the gradient depends on the version of PyTorch.
    Row("clamp", lambda x: x.clamp(-0.375, 0.875), X, {"low": -0.375, "high": 0.875}),
    Row("cast", lambda x: x.double(), X, {"dtype": "fp64"}),
    Row("cast", lambda x: x.bool(), X, {"dtype": "bool"}),
    Row("cast", lambda x: x.int(), X, {"dtype": "int32"}, ("nan", "inf")),
    Row("to_device", lambda x: x.cpu(), X, {"device": "cpu"}),

    same("reshape", torch.reshape, X, shape=[-1, 2, 5]),
    Row("permute", lambda x: x.permute(2, 0, 1), X, {"axes": [2, 0, 1]}),
    Row("slice", lambda x: x[:, :, -4:9:2], X, {"axis": 2, "start": -4, "stop": 9, "step": 2}),
    Row("broadcast_to", lambda x: x.expand(2, 4, 5), {"x": real(4, 1)}, {"shape": [2, 4, 5]}),
    Row("concat", lambda parts: torch.cat(parts, 1), {"parts": [real(N, 2), real(N, 0), real(N, 5)]}, {"axis": 1}),
    Row("split", lambda x: x.split([1, 0, 3], 1), X, {"sizes": [1, 0, 3], "axis": 1}),
    Row("pad", lambda x: F.pad(x, [0, 0, 1, 2], value=7), X, {"axis": 1, "before": 1, "after": 2, "value": 7}),

    *reduction("sum", torch.sum),
    *reduction("mean", torch.mean, integers=False, differs=("empty",)),
    *reduction("var", torch.var, integers=False, differs=("empty",)),
    *reduction("var", torch.var, integers=False, differs=("empty",), correction=0),
    *reduction("logsumexp", torch.logsumexp, integers=False),
    *reduction("prod", product),
    Row("sum_to", lambda x: x.sum_to_size(4, 1), X, {"shape": [4, 1]}),
    Row("max", first_extreme(torch.max), X, {"axes": [0, 2]}),
    Row("min", first_extreme(torch.min), X, {"axes": [0, 2]}),
    Row("cumsum", lambda x: x.cumsum(1), X, {"axis": 1}),
    Row("cumsum", lambda x: x.flip(1).cumsum(1).flip(1), {"x": whole(N, 9)}, {"reverse": True}),
    Row("sort", lambda x: x.sort(dim=1, stable=True), X, {"axis": 1}),
    Row("sort", lambda x: x.sort(descending=True, stable=True), {"x": real(N, 70)}, {"descending": True}),
    Row("sort", lambda x: x.sort(stable=True), {"x": whole(N, 70)}),
    Row("topk", stable_topk(5, 1, True), {"x": real(N, 70)}, {"k": 5}),
    Row("topk", stable_topk(2, 1, False), X, {"k": 2, "axis": 1, "largest": False}),

    Row("gather", lambda x, index: x.gather(1, index), {**X, "index": below(4, N, 6, 5)}, {"axis": 1}),
    Row("index_select", lambda x, index: x.index_select(1, index), {**X, "index": below(4, 6)}, {"axis": 1}),
    Row("embedding", lambda weight, ids: F.embedding(ids, weight), {"weight": real(5, 4), "ids": below(5, N, 6)}),
    Row("one_hot", lambda ids: F.one_hot(ids, 5), {"ids": below(5, N, 6)}, {"classes": 5, "dtype": "int64"}),
    Row("scatter", scatter_in_order, SCATTERED),
    Row("scatter_add", lambda x, index, source: x.scatter_add(1, index, source), SCATTERED),
    Row("scatter_add", lambda x, index, source: x.scatter_add(1, index, source),
        {**SCATTERED, "x": whole(N, 5), "source": whole(N, 7)}),

    Row("matmul", torch.matmul, {"a": real(N, 1, 4, 5), "b": real(2, 5, 6)}),
    Row("linear", F.linear, {**X, "weight": real(6, 5), "bias": real(6)}),
    same("conv2d", F.conv2d, {**IMAGES, "weight": real(6, 2, 3, 2), "bias": real(6)}, groups=2, **WINDOWS),
    same("conv_transpose2d", F.conv_transpose2d, {**IMAGES, "weight": real(4, 3, 3, 2), "bias": real(6)},
         groups=2, output_padding=[1, 0], **WINDOWS),
    Row("unfold", lambda x: F.unfold(x, [3, 2], **WINDOWS).transpose(0, 1), IMAGES, {"kernel": [3, 2], **WINDOWS}),
    Row("fold", lambda columns: F.fold(columns.transpose(0, 1), [7, 8], [3, 2], **WINDOWS),
        {"columns": real(12, N, 40)}, {"size": [7, 8], "kernel": [3, 2], **WINDOWS}),
    Row("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES, {"kernel": [3], "stride": [2], "padding": [1]}),
    Row("avg_pool2d", lambda x: F.avg_pool2d(x, [2, 3], padding=1), IMAGES, {"kernel": [2, 3], "padding": [1]}),
    *(interpolate(size, *how) for size in ([10, 12], [3, 11], [1, 4])
      for how in (("nearest", False), ("bilinear", False), ("bilinear", True))),

    Row("layer_norm", lambda x, *affine: F.layer_norm(x, [4], *affine), {"x": real(N, 5, 4), **AFFINE}),
    Row("rms_norm", lambda x, weight: F.rms_norm(x, [5], weight, 1e-6), {**X, "weight": real(5)}),
    Row("group_norm", lambda x, *affine: F.group_norm(x, 2, *affine), {**IMAGES, **AFFINE}, {"groups": 2}),
    Row("batch_norm", batch_norm, {**IMAGES, **AFFINE}, differs=("empty",)),
    Row("batch_norm", batch_norm, {"x": real(9, 4), **AFFINE}),
    Row("batch_norm", lambda x, weight, bias, *running: F.batch_norm(x, *running, weight, bias),
        {**IMAGES, **AFFINE, "running_mean": positive(4, constant=True), "running_var": positive(4, constant=True)}),
    Row("attention", lambda *qkv: attention(*qkv, is_causal=True), HEADS, {"causal": True}),
    Row("attention", lambda *qkv: attention(*qkv, scale=0.2), {**HEADS, "bias": real(4, 5, 5)}, {"scale": 0.2}),

    Row("mse_loss", F.mse_loss, PAIR, differs=("empty",)),
    Row("bce_with_logits", F.binary_cross_entropy_with_logits,
        {"logits": real(N, 9), "targets": Input((N, 9), 0, 1)}, differs=("empty", "-inf")),
    Row("huber", lambda *pair: F.huber_loss(*pair, "none", 0.5), PAIR, {"delta": 0.5}),
    Row("kl_div", lambda *pair: F.kl_div(*pair, reduction="none"),
        {"log_probs": real(N, 9), "targets": Input((N, 9), 0, 1)}),
    *(cross_entropy(how, smoothing, weighted) for how in ("mean", "sum", "none")
      for smoothing in (0.0, 0.2) for weighted in (False, True)),
    Row("linear_cross_entropy", lambda x, weight, targets: F.cross_entropy(F.linear(x, weight), targets),
        {"x": real(N, 5), "weight": real(7, 5), "targets": below(7, N)}, differs=("empty",)),
    Row("global_norm", torch.nn.utils.get_total_norm,
        {"parts": [Input((N, 4), constant=True), Input((7,), constant=True)]}),
]

COUNT, LOGITS = 20_000, torch.tensor([0.0, 1.0, -math.inf, 2.0])
DRAWS = {
    "uniform": ({"shape": [COUNT], "low": -1, "high": 3}, lambda: torch.empty(COUNT).uniform_(-1, 3)),
    "normal": ({"shape": [COUNT], "mean": 1, "deviation": 2}, lambda: torch.normal(1, 2, [COUNT])),
    "randint": ({"shape": [COUNT], "low": -2, "high": 5}, lambda: torch.randint(-2, 5, [COUNT])),
    "dropout": ({"x": torch.ones(COUNT), "p": 0.75}, lambda: F.dropout(torch.ones(COUNT), 0.75)),
    "categorical": ({"logits": LOGITS.expand(COUNT, 4)}, lambda: LOGITS.softmax(0).multinomial(COUNT, True)),
}
# Each with its attributes, its state, and PyTorch's optimiser.
STEPS = {
    "adamw": ({"weight_decay": 0.1}, ("m", "v"), torch.optim.AdamW),
    "sgd": ({"weight_decay": 0.1, "momentum": 0.9}, ("velocities",), torch.optim.SGD),
}
# fmt: on


def flat(results):
    if isinstance(results, torch.Tensor):
        return [results]
    return [x for part in results for x in flat(part)]


def outcome(call):
    """The results, or None for a refusal."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's, about statistics of nothing
            return flat(call())
    except (ValueError, RuntimeError, IndexError, ZeroDivisionError):
        return None


class AgainstTorch(TestCase):
    def compare(self, row, edge, dtype=torch.float64):
        torch.manual_seed(0)
        inputs = {
            name: [part.draw(edge, dtype) for part in spec]
            if isinstance(spec, list)
            else spec.draw(edge, dtype)
            for name, spec in row.inputs.items()
        }
        floats = [x for x in flat(inputs.values()) if x.is_floating_point()]
        if edge in SPECIAL and floats:
            floats[0].detach().view(-1)[floats[0].numel() // 2] = SPECIAL[edge]
        bound = 1e-10 if dtype == torch.float64 else 2e-5
        close = {"rtol": bound, "atol": bound, "equal_nan": True}

        def ours():
            return getattr(pb, row.op)(**inputs, **row.attrs)

        def theirs():
            return row.reference(*inputs.values())

        if edge == "empty":
            got, wanted = outcome(ours), outcome(theirs)
            self.assertEqual(got is None, wanted is None, "only one side refuses")
            if got is None:
                return
        else:
            got, wanted = flat(ours()), flat(theirs())
        got = got[: len(wanted)]
        torch.testing.assert_close(got, wanted, **close)

        for a, b in zip(got, wanted):
            self.assertTrue(b.requires_grad or not a.requires_grad)
        leaves = [x for x in floats if x.requires_grad]
        outputs = [i for i, y in enumerate(wanted) if y.requires_grad]
        cotangents = [torch.randn_like(wanted[i]) for i in outputs]

        def gradients(results):
            live = [(results[i], g) for i, g in zip(outputs, cotangents)]
            total = sum((y * g).sum() for y, g in live if y.requires_grad)
            if not torch.is_tensor(total):
                return [torch.zeros_like(x) for x in leaves]
            return torch.autograd.grad(total, leaves, materialize_grads=True)

        for x, a, b in zip(leaves, gradients(got), gradients(wanted)):
            # There is no derivative at NaN, at infinity or at a pole.
            defined = x.isfinite() & b.isfinite()
            torch.testing.assert_close(a[defined], b[defined], **close)

    def test_every_op_is_compared_or_is_not_in_pytorch(self):
        compared = {row.op for row in TABLE} | set(DRAWS) | set(STEPS)
        self.assertEqual(compared & NOT_IN_PYTORCH, set())
        self.assertEqual(compared | NOT_IN_PYTORCH, set(OPS))

    def test_values_and_gradients(self):
        for row in TABLE:
            for dtype in torch.float64, torch.float32:
                with self.subTest(row.op, attrs=row.attrs, dtype=dtype):
                    self.compare(row, "", dtype)

    def test_edge_inputs(self):
        for row in TABLE:
            for edge in EDGES:
                with self.subTest(row.op, attrs=row.attrs, edge=edge):
                    if edge in row.differs:
                        self.assertRaises(AssertionError, self.compare, row, edge)
                    else:
                        self.compare(row, edge)

    def test_random_ops_have_the_same_distributions(self):
        for op, (arguments, theirs) in DRAWS.items():
            with self.subTest(op):
                ours = getattr(pb, op)(key=torch.tensor([1, 2]), **arguments)
                a, b = ours.sort()[0], theirs().sort()[0]
                self.assertEqual((a.dtype, a.shape), (b.dtype, b.shape))
                # Kolmogorov-Smirnov: equal distributions fail once in a million.
                ranks = [torch.searchsorted(x, torch.cat([a, b])) for x in (a, b)]
                gap = (ranks[0] - ranks[1]).abs().max() / COUNT
                self.assertLess(gap, 2.7 * math.sqrt(2 / COUNT))

    def test_optimisers_take_the_same_steps(self):
        for op, (attrs, state_names, optimiser) in STEPS.items():
            with self.subTest(op):
                ours = torch.randn(5, 7, dtype=torch.float64)
                theirs = ours.clone().requires_grad_()
                optimizer = optimiser([theirs], lr=0.125, **attrs)
                state = {name: [torch.zeros_like(ours)] for name in state_names}
                if op == "adamw":
                    state["steps"] = torch.tensor(0)
                for _ in range(3):
                    theirs.grad = torch.randn_like(ours)
                    getattr(pb, op)(
                        weights=[ours],
                        masters=[],
                        gradients=[theirs.grad],
                        lr=torch.tensor(0.125),
                        norm=pb.global_norm([theirs.grad]),
                        **state,
                        **attrs,
                    )
                    optimizer.step()
                torch.testing.assert_close(ours, theirs.detach(), rtol=1e-10, atol=0)
