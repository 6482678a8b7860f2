"""Signatures, docstrings, options and errors."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any
from unittest import mock

import pullback.torch as pb
import torch
from pullback._registry import OPS
from pullback.torch import _eager
from support import TestCase, kda_inputs


class Interface(TestCase):
    def test_every_op_has_its_function(self) -> None:
        self.assertLessEqual({"kda", "nsa", "ttt", "nf4_linear"}, OPS.keys())
        self.assertTrue(files("pullback").joinpath("py.typed").is_file())
        for op in OPS.values():
            function = getattr(pb, op.name)
            names = [member.name for member in (*op.inputs, *op.attrs)]
            self.assertEqual(list(inspect.signature(function).parameters), names)
            for field in (*op.inputs, *op.outputs):
                self.assertIn(f"{field.name}: ", function.__doc__)
        self.assertIn("delta rule", pb.kda.__doc__)
        self.assertEqual(pb.KdaResult._fields, ("o", "final_state"))

    def test_an_elementwise_result_keeps_its_inputs_layout(self) -> None:
        x = torch.randn(2, 5, 3, 4, device=self.device)
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        y = pb.relu(x)
        (dx,) = torch.autograd.grad(y, x, torch.ones(x.shape, device=self.device))
        self.assertEqual((y.stride(), dx.stride()), (x.stride(), x.stride()))
        self.assertTrue(torch.equal(y, x.relu()) and torch.equal(dx, (x > 0).float()))
        self.assertTrue(pb.clone(x).is_contiguous())

    def test_errors_have_the_librarys_words(self) -> None:
        x, weight = torch.ones(2, 3), torch.ones(3)
        nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
        mistakes: list[tuple[dict[str, Any], str]] = [
            ({"weight": torch.ones(4)}, "weight must have shape [D] with D = 3"),
            ({"weight": weight.double()}, "weight must be fp32 (as is x), got fp64[3]"),
            ({"x": x.int()}, "x must be a float tensor, got int32[2, 3]"),
            ({"x": x.half()}, "x must be one of fp64, fp32, bf16"),
            ({"x": x.cfloat()}, "x has the unsupported torch.complex64"),
            ({"weight": None}, "weight is missing"),
            ({"eps": "small"}, 'eps must be a number, got "small"'),
            ({"eps": x}, 'eps must be a number, got "<torch.Tensor>"'),
            ({"x": x.to_sparse()}, "x must be a strided tensor, got torch.sparse_coo"),
            ({"x": nested}, "x must be a strided tensor, got a nested one"),
        ]
        for change, words in mistakes:
            with self.subTest(words), self.assertRaises(ValueError) as caught:
                pb.rms_norm(**{"x": x, "weight": weight} | change)
            self.assertIn(f"rms_norm: {words}", str(caught.exception))
        with self.assertRaisesRegex(ValueError, "kda: chunk_size must be 16, 32 or 64"):
            pb.kda(*kda_inputs("cpu"), chunk_size=7)
        with self.assertRaisesRegex(ValueError, "cast: dtype must be one of fp64"):
            pb.cast(x, dtype="fp8")
        with self.assertRaisesRegex(ValueError, "x is on meta"):
            pb.rms_norm(x.to("meta"), weight)

    def test_arithmetic_takes_exactly_two_operands(self) -> None:
        x = torch.full((3,), 0.1).bfloat16()
        with self.assertRaisesRegex(ValueError, "multiply: b is missing"):
            pb.multiply(x)
        with self.assertRaisesRegex(ValueError, "add: number .* both are given"):
            pb.add(x, x, number=5.0)
        self.assert_same(pb.multiply(x, number=2), 2 * x)
        self.assert_same(pb.equal(x, number=0.1), x == 0.1)
        self.assert_same(pb.greater(x, number=0.1), x > 0.1)

    def test_the_manuals_differences_from_pytorch(self) -> None:
        def slope(f: Any, *values: float) -> Any:
            x = torch.tensor(values, requires_grad=True)
            return torch.autograd.grad(f(x).sum(), x)[0].tolist()

        self.assertEqual(slope(lambda x: pb.max(x).y, 1.0, 1.0), [1, 0])
        self.assertEqual(slope(lambda x: pb.clamp(x, low=0), 0.0), [1])
        self.assertEqual(pb.cross_entropy(torch.ones(1, 3), torch.tensor([-100])), 0)
        wild = pb.cast(torch.tensor([1e20, torch.nan]), dtype=torch.int32)
        self.assertEqual(wild.tolist(), [2**31 - 1, 0])
        for refused in pb.mean, lambda x: pb.add(x, x.double()):
            self.assertRaises(ValueError, refused, torch.ones(0))
        self.assertRaises(ValueError, pb.add, torch.tensor([1]), number=0.5)

    def test_attributes_that_python_holds_equal_are_told_apart(self) -> None:
        x = torch.tensor([[-1.0, 2.0]])
        for _ in range(2):
            for zero in 0.0, -0.0:
                sign = pb.clamp(x, low=zero)[0, 0].signbit()
                self.assertEqual(bool(sign), str(zero) == "-0.0")
            self.assertEqual(pb.slice(x, axis=1, stop=1).shape, (1, 1))
            with self.assertRaisesRegex(ValueError, "slice: axis must be"):
                pb.slice(x, axis=True, stop=1)

    def test_a_repeated_call_sees_what_has_changed(self) -> None:
        x, axes = torch.ones(2, 3), [0]
        self.assertEqual(pb.sum(x, axes=axes).numel(), 3)
        axes[0] = 1
        self.assertEqual(pb.sum(x, axes=axes).numel(), 2)

        self.assertFalse(pb.clone(x).requires_grad)
        self.assert_same(pb.clone(x.cfloat().mul(1j).conj().imag), -x)
        self.assertTrue(pb.clone(x.to("meta")).is_meta)
        with self.assertRaisesRegex(ValueError, "must be a strided tensor"):
            pb.clone(x.to_sparse())
        with self.assertRaisesRegex(ValueError, "got a nested one"):
            pb.clone(torch.nested.nested_tensor([x, x[:1]]))
        with self.assertRaisesRegex(ValueError, "unsupported torch.complex64"):
            pb.clone(x.cfloat())
        self.assertTrue(pb.clone(x.requires_grad_()).requires_grad)
        with torch.no_grad():
            self.assertFalse(pb.clone(x).requires_grad)

    def test_an_attribute_may_change_with_every_call(self) -> None:
        x = torch.zeros(1)
        lows = list(range(2100))
        self.assertEqual([int(pb.clamp(x, low=low)) for low in lows], lows)

    def test_what_is_no_tensor(self) -> None:
        with self.assertRaisesRegex(TypeError, "sin: x must be a tensor, got list"):
            pb.sin([1.0])
        with self.assertRaisesRegex(TypeError, "parts must be a list of tensors"):
            pb.concat(torch.ones(2, 2))

    def test_a_bad_index_is_an_error(self) -> None:
        with self.assertRaisesRegex((ValueError, RuntimeError), "embedding: .*7"):
            pb.embedding(torch.ones(4, 2), torch.tensor([7]))

    def test_with_no_gpu_there_is_nothing_to_wait_for(self) -> None:
        with (
            mock.patch.object(torch.cuda, "is_available", return_value=False),
            mock.patch.object(torch.cuda, "current_stream") as current_stream,
        ):
            pb.synchronize()
        current_stream.assert_not_called()

    def test_the_allocators_error_is_passed_on(self) -> None:
        def refuse(*_: Any, **__: Any) -> None:
            raise torch.OutOfMemoryError("none left")

        x = torch.ones(3)
        with (
            mock.patch.object(_eager, "_allocator", return_value=refuse),
            self.assertRaisesRegex(torch.OutOfMemoryError, "none left"),
        ):
            pb.sin(x)
        torch.testing.assert_close(pb.sin(x), x.sin())

    def test_a_dtype_is_pytorchs_or_a_word(self) -> None:
        x = torch.tensor([1.5, -2.0])
        for dtype in torch.bfloat16, torch.float64, torch.int32, torch.bool:
            self.assert_same(pb.cast(x, dtype=dtype), x.to(dtype))
        self.assert_same(pb.cast(x, dtype="bf16"), x.bfloat16())
        compiled = torch.compile(
            lambda x: pb.cast(x, dtype=torch.bfloat16), fullgraph=True, backend="eager"
        )
        self.assert_same(compiled(x), x.bfloat16())
        with self.assertRaisesRegex(ValueError, 'one of fp64.*"float16"'):
            pb.cast(x, dtype=torch.float16)

    def test_infinite_attributes(self) -> None:
        x = torch.tensor([-2.0, 3.0])
        self.assert_same(pb.clamp(x, low=0, high=float("inf")), x.relu())

    def test_determinism_follows_pytorch(self) -> None:
        self.addCleanup(torch.use_deterministic_algorithms, False)
        pb.set_option("deterministic", False)
        for wanted in True, False:
            torch.use_deterministic_algorithms(wanted)
            pb.sin(torch.ones(1))
            self.assertEqual(pb.get_option("deterministic"), wanted)
        with self.assertRaisesRegex(ValueError, "speed"):
            pb.set_option("speed", 11)

    def test_threads(self) -> None:
        inputs = kda_inputs("cpu", size=8)

        def step(_: int) -> Any:
            return torch.autograd.grad(pb.kda(*inputs).o.sum(), inputs)

        with ThreadPoolExecutor(4) as pool:
            self.assert_same(list(pool.map(step, range(16))), [step(0)] * 16)
