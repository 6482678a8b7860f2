"""The ops as members of PyTorch's autograd."""

import gc
import weakref

import pullback.torch as pb
import torch
from support import TestCase, case, kda_inputs, needs_gpu
from torch import Tensor
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint


class OnCpu(TestCase):
    def rope_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        angles = torch.rand(5, 2, device=self.device)
        return self.randn(1, 5, 2, 8), angles.cos(), angles.sin()

    def test_an_unused_output_counts_as_zero(self) -> None:
        inputs = kda_inputs(self.device)
        for used in range(2):
            outputs = pb.kda(*inputs)
            seeds = [torch.full_like(y, i == used) for i, y in enumerate(outputs)]
            wanted = grad(outputs, inputs, seeds, retain_graph=True)
            self.assert_same(grad(outputs[used].sum(), inputs), wanted)

    def test_nothing_is_recorded_without_gradients(self) -> None:
        inputs = kda_inputs(self.device)
        wanted = pb.kda(*inputs).o
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                o, view = pb.kda(*inputs).o, pb.slice(inputs[0], axis=1, stop=2)
            self.assertFalse(o.requires_grad or view.requires_grad)
            self.assert_same(o, wanted)

    def test_constants_carry_no_gradient(self) -> None:
        x = self.randn(3, 4)
        self.assertFalse(pb.stop_gradient(x).requires_grad)
        y, index = pb.max(x, axes=[1])
        self.assertEqual((y.requires_grad, index.requires_grad), (True, False))
        self.assert_same(grad(y.sum(), x), grad(x.amax(1).sum(), x))

    def test_saved_tensors_are_checked_and_others_are_not_kept(self) -> None:
        x, weight = self.randn(3, 4).clone(), self.randn(4)
        y = pb.rms_norm(x, weight)
        x.add_(1)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            y.sum().backward()

        total = pb.add(x, x)
        storage = weakref.ref(x.untyped_storage())
        del x, y
        gc.collect()
        self.assertIsNone(storage())
        self.assertTrue(total.requires_grad)

    def test_a_saved_output_is_checked(self) -> None:
        y = pb.softmax(self.randn(3, 4))
        y.mul_(2)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            y.sum().backward()

    def test_an_output_is_an_ordinary_tensor(self) -> None:
        x = self.randn(3, 4)
        y = pb.sin(x)
        self.assertIsNone(y._base)
        self.assertTrue(y.untyped_storage().resizable())
        torch.testing.assert_close(grad(y.mul_(2).sum(), x)[0], 2 * x.cos())

    def test_create_graph_gives_higher_derivatives(self) -> None:
        x, w, gain = self.randn(6, 4), self.randn(5, 6), self.randn(5)
        functional = torch.nn.functional

        def ours() -> Tensor:
            h = pb.rms_norm(pb.tanh(pb.linear(x.T, w)), gain, eps=1e-6)
            return pb.multiply(pb.softmax(h), pb.exp(h.T).T)

        def theirs() -> Tensor:
            h = functional.rms_norm(functional.linear(x.T, w).tanh(), (5,), gain, 1e-6)
            return h.softmax(-1) * h.exp()

        def derivatives(y: Tensor) -> list[Tensor]:
            found: list[Tensor] = []
            for _ in range(3):
                gradients = grad(y.sin().sum(), (x, w, gain), create_graph=True)
                found += gradients
                y = torch.cat([g.flatten() for g in gradients]) / 100
            return found

        torch.testing.assert_close(
            derivatives(ours()), derivatives(theirs()), rtol=1e-3, atol=1e-4
        )

    def test_create_graph_works_where_the_vjp_reads_no_input(self) -> None:
        x, w = self.randn(6, 4), self.randn(5, 4)
        targets = torch.tensor([0, 4, -100, 2, 2, 1], device=self.device)

        def penalty_gradients(loss: Tensor) -> tuple[Tensor, ...]:
            slopes = grad(loss, (x, w), create_graph=True)
            return grad(sum(g.square().sum() for g in slopes), (x, w))

        torch.testing.assert_close(
            penalty_gradients(pb.linear_cross_entropy(x, w, targets)),
            penalty_gradients(torch.nn.functional.cross_entropy(x @ w.T, targets)),
        )

    def test_only_create_graph_minds_an_input_that_the_vjp_does_not_read(self) -> None:
        leaf, w = self.randn(3, 4), self.randn(5, 4)
        targets = torch.tensor([0, 4, 2], device=self.device, dtype=torch.int32)
        wanted = grad(pb.linear_cross_entropy(leaf, w, targets), (leaf, w))
        for name in "x", "targets":
            for fault in "inplace operation", "inference mode":
                inputs = {"x": leaf * 1, "targets": targets.clone()}
                if fault == "inference mode":
                    with torch.inference_mode():
                        inputs[name] = inputs[name].clone()
                loss = pb.linear_cross_entropy(inputs["x"], w, inputs["targets"])
                if fault == "inplace operation":
                    inputs[name].zero_()
                self.assert_same(grad(loss, w, retain_graph=True), wanted[1:])
                with self.assertRaisesRegex(RuntimeError, f"needs {name}, .*{fault}"):
                    grad(loss, w, create_graph=True)

    def test_inputs_kept_for_create_graph_are_freed(self) -> None:
        leaf, w = self.randn(3, 4), self.randn(5, 4)
        targets = torch.tensor([0, 4, 2], device=self.device)
        memory = []

        def forward(overwrites: bool = False) -> Tensor:
            x = leaf * 1
            memory.append(weakref.ref(x.untyped_storage()))
            loss = pb.linear_cross_entropy(x, w, targets)
            return x.add_(loss) if overwrites else loss

        loss = forward()
        loss.backward(retain_graph=True)
        self.assertIsNotNone(memory[-1]())
        loss.backward()
        self.assertIsNone(memory[-1]())
        forward(overwrites=True)
        self.assertIsNone(memory[-1]())
        loss = checkpoint(forward, use_reentrant=False)
        self.assertIsNone(memory[-1]())

        def second(loss: Tensor) -> tuple[Tensor, ...]:
            (slope,) = grad(loss, w, create_graph=True)
            return grad(slope.square().sum(), (leaf, w))

        plain = torch.nn.functional.cross_entropy(leaf @ w.T, targets)
        torch.testing.assert_close(second(loss), second(plain))

    def test_a_frozen_linear_layer_does_not_keep_its_input(self) -> None:
        leaf, w = self.randn(3, 64), self.randn(64, 64).detach() / 8
        packed, absmax = pb.nf4_quantize(w)
        w = pb.nf4_dequantize(packed, absmax, shape=[64, 64])
        derivatives = []
        for layer in (
            lambda x: x @ w.T,
            lambda x: pb.lora_linear(x, w),
            lambda x: pb.nf4_linear(x, packed, absmax, out_features=64),
        ):
            x = leaf * 1
            memory = weakref.ref(x.untyped_storage())
            x += layer(x)
            x = x * 1
            self.assertIsNone(memory())
            (slope,) = grad(x.sin().sum(), leaf, create_graph=True)
            derivatives.append((slope, *grad(slope.square().sum(), leaf)))
            torch.testing.assert_close(
                derivatives[-1], derivatives[0], rtol=1e-3, atol=1e-3
            )

    def test_a_detached_alias_stays_constant_in_a_second_derivative(self) -> None:
        x = self.randn(3)
        (slope,) = grad(pb.multiply(x.detach(), x).sum(), x, create_graph=True)
        torch.testing.assert_close(grad((slope * x).sum(), x)[0], x.detach())

    def test_an_op_without_higher_derivatives_is_named(self) -> None:
        inputs = kda_inputs(self.device)
        slope = grad(pb.kda(*inputs).o.sum(), inputs, create_graph=True)[0]
        with self.assertRaisesRegex(RuntimeError, "kda has no higher derivatives"):
            slope.sum().backward()

    def test_a_second_backward_is_refused(self) -> None:
        y = pb.sin(self.randn(3)).sum()
        y.backward()
        with self.assertRaisesRegex(RuntimeError, "a second time"):
            y.backward()

    def test_other_modes_of_differentiation_are_refused(self) -> None:
        x, words = self.randn(3).detach(), "sin: torch.func and forward mode"
        with self.assertRaisesRegex(RuntimeError, words):
            torch.vmap(pb.sin)(x)
        with forward_ad.dual_level(), self.assertRaisesRegex(RuntimeError, words):
            pb.sin(forward_ad.make_dual(x, x))

    def test_gradients_that_share_memory_accumulate_apart(self) -> None:
        for op in pb.add, lambda a, b: pb.add_rms_norm(a, b, self.randn(4)).y:
            a, b, seed = self.randn(3, 4), self.randn(3, 4), self.randn(3, 4).detach()
            original = seed.clone()
            op(a, b).backward(seed)
            before = b.grad.clone()
            a.grad.zero_()
            self.assert_same((b.grad, seed), (before, original))

    def test_in_place(self) -> None:
        q, cos, sin = self.rope_inputs()
        seed = torch.randn_like(q)
        original = seed.clone()
        wanted = pb.mla_q_rope(q, cos, sin, d_nope=4)
        x = q.clone()
        stale = x.square()
        self.assertIs(pb.mla_q_rope_(x, cos, sin, d_nope=4), x)
        self.assert_same((x, grad(x, q, seed)), (wanted, grad(wanted, q, seed)))
        self.assert_same(seed, original)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            stale.sum().backward()

    def test_in_place_on_a_view(self) -> None:
        q, cos, sin = self.rope_inputs()
        seed = torch.randn_like(q)
        wanted = torch.cat([q[:, :, :1], pb.rope(q[:, :, 1:], cos, sin)], 2)
        x = q.clone()
        pb.rope_(x[:, :, 1:], cos, sin)
        self.assert_same((x, grad(x, q, seed)), (wanted, grad(wanted, q, seed)))

    def test_in_place_leaves_a_leaf_alone(self) -> None:
        q, cos, sin = self.rope_inputs()
        original = q.detach().clone()
        for target in q, q[:, :, 1:]:
            with self.assertRaisesRegex(RuntimeError, "rope_: cannot overwrite x"):
                pb.rope_(target, cos, sin)
        self.assert_same(q.detach(), original)
        with torch.no_grad():
            self.assertIs(pb.rope_(q, cos, sin), q)
        self.assertEqual(q._version, 1)
        self.assert_same(q.detach(), pb.rope(original, cos, sin))

    def test_an_optimiser_writes_its_lists(self) -> None:
        weights = [self.randn(3), self.randn(2, 2)]
        gradients = [torch.randn_like(w) for w in weights]
        wanted = [w - 0.5 * g for w, g in zip(weights, gradients)]
        lr, norm = torch.tensor([0.5, 1], device=self.device).clone().unbind()
        with self.assertRaisesRegex(RuntimeError, "cannot overwrite weights.0"):
            pb.sgd(weights, None, None, gradients, lr, norm)
        with torch.no_grad():
            pb.sgd(weights, None, None, gradients, lr, norm)
        torch.testing.assert_close(weights, wanted)
        self.assertEqual([w._version for w in weights], [1, 1])

    def test_views_and_lists(self) -> None:
        x = self.randn(4, 6)
        parts = pb.split(x, sizes=[2, 4], axis=1)
        self.assertEqual(
            [p.data_ptr() for p in parts], [x.data_ptr(), x[0, 2].data_ptr()]
        )
        y, wanted = pb.concat(parts[::-1], axis=1), x.roll(4, 1)
        seed = torch.randn_like(y)
        self.assert_same((y, grad(y, x, seed)), (wanted, grad(wanted, x, seed)))

    def test_mla_values_are_not_copied(self) -> None:
        latent = self.randn(1, 5, 2, 8)
        v = pb.mla_kv_assemble(latent, self.randn(1, 5, 4), d_nope=3).v
        self.assertEqual(v.data_ptr(), latent[..., 3:].data_ptr())

    def test_empty_tensors(self) -> None:
        inputs = kda_inputs(self.device, tokens=0)
        o, state = pb.kda(*inputs)
        self.assert_same(state, torch.zeros_like(state))
        gradients = grad(o.sum() + state.sum(), inputs)
        self.assertEqual([g.shape for g in gradients], [x.shape for x in inputs])

    def test_a_lazily_negated_input(self) -> None:
        x = torch.randn(4, dtype=torch.complex64, device=self.device)
        self.assert_same(pb.clone(x.conj().imag), -x.imag)

    def test_a_sparse_cotangent(self) -> None:
        x, ids = self.randn(4, 2), torch.tensor([1, 3, 1], device=self.device)
        got, wanted = (
            grad(torch.embedding(pb.sin(x), ids, sparse=sparse).sum(), x)
            for sparse in (True, False)
        )
        self.assert_same(got, wanted)

    def test_checkpointing_and_offloading(self) -> None:
        for name in "kda_grouped_state", "nsa_d64", "qlora_linear_cross_entropy":
            with self.subTest(name):
                loaded = case(name)
                call, inputs = (
                    loaded.function(),
                    loaded.inputs(self.device, torch.bfloat16),
                )
                wanted = loaded.gradients(inputs, call(inputs))
                recomputed = checkpoint(call, inputs, use_reentrant=False)
                self.assert_same(loaded.gradients(inputs, recomputed), wanted)
                with torch.autograd.graph.save_on_cpu():
                    offloaded = call(inputs)
                self.assert_same(loaded.gradients(inputs, offloaded), wanted)


@needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_the_inputs_of_fused_kernels_may_be_overwritten(self) -> None:
        leaf, weight = self.randn(1, 3, 192), self.randn(192)
        angles = torch.rand(3, 32, device=self.device)
        for op in (
            lambda x: pb.add_rms_norm(x, x, weight),
            lambda x: pb.split_rope(x, angles.cos(), angles.sin(), heads=1, kv_heads=1),
        ):
            wanted = grad(op(leaf * 1)[0].sum(), leaf)
            x = leaf * 1
            y = op(x)[0]
            x.zero_()
            self.assert_same(grad(y.sum(), leaf), wanted)
