"""What the tests of the Python package share. They need only PyTorch."""

import json
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pullback.torch as pb
import torch
from pullback._registry import OPS
from torch import Tensor
from torch._inductor import config as inductor

# The ops are opaque to the compiler. Probing the CPU's vector units and precompiling headers would take it a minute.
inductor.cpp.vec_isa_ok = False
inductor.cpp_cache_precompile_headers = False

Tensors = dict[str, Tensor]
CASES = Path(__file__).parent.parent / "cases"
STORED = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

# Where PyTorch has a GPU and the package cannot use it, the tests fail.
needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")


@dataclass
class Case:
    op: str
    attrs: dict[str, Any]
    bf16_tolerance: float
    tensors: Tensors

    @staticmethod
    def load(path: Path) -> "Case":
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        notes = header.pop("__metadata__")
        tensors = {}
        for name, entry in header.items():
            begin, end = (start + offset for offset in entry["data_offsets"])
            dtype, raw = STORED[entry["dtype"]], bytearray(data[begin:end])
            flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0)
            tensors[name] = flat.to(dtype).view(entry["shape"])
        tolerance = float(notes.get("tolerance.bf16", 2e-2))
        return Case(notes["op"], json.loads(notes["attrs"]), tolerance, tensors)

    def group(self, prefix: str) -> Tensors:
        return {
            name.removeprefix(prefix): x
            for name, x in self.tensors.items()
            if name.startswith(prefix)
        }

    def tolerance(self, dtype: torch.dtype) -> float:
        return {torch.float64: 1e-9, torch.float32: 1e-4}.get(
            dtype, self.bf16_tolerance
        )

    def inputs(self, device: str, dtype: torch.dtype) -> Tensors:
        """Those that have an expected gradient are leaves."""
        fields = {field.name: field for field in OPS[self.op].inputs}
        made = {}
        for name, x in self.group("in.").items():
            field = fields[name.partition(".")[0]]
            if x.is_floating_point() and field.dtype is None:
                is_wide = field.wide or x.dtype == torch.float32
                x = x.to(
                    torch.promote_types(dtype, torch.float32) if is_wide else dtype
                )
            x = x.to(device, copy=True)
            made[name] = x.requires_grad_(f"grad.{name}" in self.tensors)
        return made

    def function(self) -> Callable[[Tensors], Tensors]:
        op, attrs = getattr(pb, self.op), self.attrs
        names = [field.name for field in OPS[self.op].outputs]

        def call(inputs: Tensors) -> Tensors:
            result = op(**inputs, **attrs)
            return dict(zip(names, result if len(names) > 1 else [result]))

        return call

    def gradients(self, inputs: Tensors, outputs: Tensors, **options: bool) -> Tensors:
        leaves = {name: x for name, x in inputs.items() if x.requires_grad}
        cotangents = self.group("cot.")
        if not cotangents:
            return {}
        gradients = torch.autograd.grad(
            [outputs[name] for name in cotangents],
            list(leaves.values()),
            [x.to(outputs[name]) for name, x in cotangents.items()],
            **options,
        )
        return dict(zip(leaves, gradients))


def case(name: str) -> Case:
    return Case.load(CASES / f"{name}.safetensors")


def kda_inputs(
    device: str, batch: int = 1, tokens: int = 70, size: int = 64
) -> list[Tensor]:
    """Leaves q, k, v, g and beta. On Hopper, these take the chunkwise kernels."""
    shape = batch, tokens, 2, size
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16) / size**0.5 for _ in range(3))
    g, beta = -0.05 * torch.rand(shape), torch.rand(shape[:3], dtype=torch.bfloat16)
    return [x.to(device).requires_grad_() for x in (q, k, v, g, beta)]


class TestCase(unittest.TestCase):
    device = "cpu"

    def setUp(self) -> None:
        torch.manual_seed(0)
        pb.set_option("deterministic", True)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, requires_grad=True)

    def assert_near(self, got: Tensor, wanted: Tensor, bound: float, name: str) -> None:
        self.assertEqual(got.shape, wanted.shape, name)
        if not wanted.is_floating_point():
            self.assertTrue(torch.equal(got.cpu(), wanted.cpu()), name)
            return
        got, wanted = (x.detach().cpu().double() for x in (got, wanted))
        error, size = float((got - wanted).norm()), float(wanted.norm())
        self.assertLessEqual(error, max(bound * size, 1e-30), name)

    def assert_same(self, got: Any, wanted: Any) -> None:
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def assert_passes(self, case: Case, dtype: torch.dtype, call: Any = None) -> None:
        inputs = case.inputs(self.device, dtype)
        outputs = (call or case.function())(inputs)
        gradients = case.gradients(inputs, outputs)
        self.assertTrue(case.group("out."))
        for prefix, got in ("out.", outputs), ("grad.", gradients):
            for name, wanted in case.group(prefix).items():
                self.assertEqual(got[name].device.type, self.device)
                self.assert_near(
                    got[name], wanted, case.tolerance(dtype), prefix + name
                )
        for name, gradient in gradients.items():
            self.assertEqual(gradient.dtype, inputs[name].dtype, name)
