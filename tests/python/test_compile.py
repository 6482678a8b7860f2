"""torch.compile, and the fake tensors under it."""

import gc
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import pullback.torch as pb
import torch
from pullback.torch import _eager
from support import TestCase, kda_inputs, needs_gpu
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters


def kda_loss(*inputs: Tensor) -> Tensor:
    return pb.kda(*inputs, scale=0.5).o


class OnCpu(TestCase):
    def setUp(self) -> None:
        super().setUp()
        torch.compiler.reset()

    def assert_agree(
        self, compiled: Callable[..., Any], eager: Callable[..., Any], *inputs: Tensor
    ) -> None:
        leaves = [x for x in inputs if x.requires_grad]
        got, wanted = compiled(*inputs), eager(*inputs)
        seed = torch.randn_like(wanted)
        torch.testing.assert_close(
            (got, torch.autograd.grad(got, leaves, seed)),
            (wanted, torch.autograd.grad(wanted, leaves, seed)),
        )

    def test_nothing_is_saved_for_higher_derivatives(self) -> None:
        leaf, w = self.randn(3, 4), self.randn(5, 4)
        targets = torch.tensor([0, 4, 2], device=self.device)
        wanted = torch.autograd.grad(pb.linear_cross_entropy(leaf, w, targets), w)
        compiled = torch.compile(
            pb.linear_cross_entropy, backend="aot_eager", fullgraph=True
        )
        x = leaf.detach().clone()
        loss = compiled(x, w, targets)
        x.zero_()
        targets.zero_()
        torch.testing.assert_close(torch.autograd.grad(loss, w), wanted)

    def test_new_batches_and_lengths_share_one_graph(self) -> None:
        counter = CompileCounterWithBackend("inductor")
        compiled = torch.compile(kda_loss, backend=counter, fullgraph=True)
        for batch, tokens in (3, 20), (4, 70), (5, 130), (2, 9):
            self.assert_agree(
                compiled, kda_loss, *kda_inputs(self.device, batch, tokens)
            )
        self.assertEqual(counter.frame_count, 2)  # the first has fixed sizes

    def test_sizes_that_are_not_affine_recompile(self) -> None:
        for op in (
            lambda x: pb.slice(x, stop=6),
            lambda x: pb.slice(x, step=2),
            lambda x: pb.reshape(x, shape=[-1]),
        ):
            compiled = torch.compile(
                op, backend="aot_eager", fullgraph=True, dynamic=True
            )
            for shape in (4, 3), (9, 5), (5, 5):
                x = self.randn(*shape)
                self.assert_agree(lambda x, f=compiled: f(x), op, x)
                self.assertEqual(op(x.to("meta")).shape, op(x).shape)

    def test_among_other_ops_with_no_graph_break(self) -> None:
        def block(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            q, latent = (x @ weight).unflatten(2, (2, 16)).split(8, 3)
            q = pb.mla_q_rope_(q * 1, cos, sin, d_nope=4)
            k, v = pb.mla_kv_assemble(latent, x[..., :4], cos, sin, d_nope=4)
            return pb.attention(q, k, v, causal=True).tanh()

        angles = torch.rand(7, 2, device=self.device)
        inputs = self.randn(2, 7, 6), self.randn(6, 32) / 3, angles.cos(), angles.sin()
        counter = CompileCounterWithBackend("inductor")
        self.assert_agree(torch.compile(block, backend=counter), block, *inputs)
        self.assertEqual(counter.frame_count, 1)

    def test_an_input_is_overwritten(self) -> None:
        x, angles = self.randn(1, 5, 2, 4).detach(), self.randn(5, 2).detach()
        tables = angles.cos(), angles.sin()
        wanted = pb.rope(x, *tables)
        torch.compile(lambda x: pb.rope_(x, *tables), fullgraph=True)(x)
        self.assert_same(x, wanted)

    def test_the_function_itself_with_changing_attributes(self) -> None:
        compiled = torch.compile(pb.attention, fullgraph=True)
        x = self.randn(1, 9, 2, 8)
        for window, scale in (2, 0.5), (3, 0.25), (4, 0.125):
            attrs = {"window": window, "scale": scale}
            self.assert_same(compiled(x, x, x, **attrs), pb.attention(x, x, x, **attrs))

    def test_frozen_inputs_and_no_grad(self) -> None:
        compiled, inputs = (
            torch.compile(kda_loss, fullgraph=True),
            kda_inputs(self.device),
        )
        inputs[0].requires_grad_(False)
        self.assert_agree(compiled, kda_loss, *inputs)
        with torch.no_grad():
            self.assert_same(compiled(*inputs), kda_loss(*inputs))

    def test_each_call_has_its_own_state_until_backward(self) -> None:
        def attend(x: Tensor) -> Tensor:
            return pb.attention(x, x, x)

        kept, forward = [], _eager.forward

        def spy(*arguments: Any) -> Any:
            results = forward(*arguments)
            kept.append(weakref.ref(results[1]["lse"].untyped_storage()))
            return results

        compiled = torch.compile(attend, fullgraph=True)
        xs = [self.randn(1, 9, 2, 8) for _ in range(2)]
        with mock.patch.object(_eager, "forward", spy):
            total = sum(compiled(x).sum() for x in xs)
        gc.collect()
        self.assertEqual([storage() is None for storage in kept], [False, False])
        got = torch.autograd.grad(total, xs)
        self.assertEqual([storage() is None for storage in kept], [True, True])
        wanted = torch.autograd.grad(sum(attend(x).sum() for x in xs), xs)
        torch.testing.assert_close(got, wanted)

    def test_checkpointing(self) -> None:
        def recomputed(*inputs: Tensor) -> Tensor:
            return torch.utils.checkpoint.checkpoint(
                kda_loss, *inputs, use_reentrant=False
            )

        compiled = torch.compile(recomputed, fullgraph=True)
        self.assert_agree(compiled, kda_loss, *kda_inputs(self.device))

    def test_an_exported_graph_runs_but_has_no_backward(self) -> None:
        class Sine(torch.nn.Module):
            def forward(self, x: Tensor) -> Tensor:
                return pb.sin(x)

        x = self.randn(3)
        y = torch.export.export(Sine(), (x.detach(),)).module()(x)
        self.assert_same(y, pb.sin(x))
        with self.assertRaisesRegex(RuntimeError, "no gradients for pullback's ops"):
            y.sum().backward()

    def test_a_caller_that_is_not_compiled_leaves_the_op_uncompiled(self) -> None:
        skipped = torch.compiler.disable(pb.sin, recursive=False)
        counter, x = CompileCounterWithBackend("eager"), self.randn(3)
        counters.clear()
        y = torch.compile(lambda x: skipped(x), backend=counter)(x)
        self.assert_same(y, pb.sin(x))
        self.assertEqual(counter.frame_count, 0)
        self.assertEqual(counters["frames"]["total"], 2)  # the lambda, and its rest

    def test_an_error_keeps_its_message(self) -> None:
        with self.assertRaisesRegex(
            Exception, r"rms_norm: weight must have shape \[D\]"
        ):
            torch.compile(pb.rms_norm, fullgraph=True)(self.randn(2, 3), self.randn(4))


@needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_with_the_compilers_cuda_graphs(self) -> None:
        def scaled(*inputs: Tensor) -> Tensor:
            return 2 * kda_loss(2 * inputs[0], *inputs[1:])

        compiled = torch.compile(scaled, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            self.assert_agree(compiled, scaled, *kda_inputs("cuda"))
