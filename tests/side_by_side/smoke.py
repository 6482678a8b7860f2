"""Runs every peer on the CPU at a tiny size, with Triton's interpreter. Needs the peers' packages, so CI does not run it.

PYTHONPATH=tools python tests/side_by_side/smoke.py

The interpreter of Triton 3.6 needs a NumPy older than 2.4.
"""

import inspect
import itertools
import os
import unittest
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
from peers import attention, timing, tuning
from peers.cases import CASES
from peers.workload import Training, Workload, build
from torch.nn.attention import SDPBackend

TINY = {"batch": 2, "length": 128, "heads": 4, "kv_heads": 1, "size": 16, "chunk": 32}
TINY |= {"width": 64, "ffn": 96, "layers": 3, "vocabulary": 200, "rows": 4, "links": 3}
TINY |= {"window": 32, "key_heads": 2, "value_heads": 4, "state_size": 8}


def tiny(name, phase, **sizes):
    (case,) = (part for part in CASES[name].by_peer() if phase in part.phases)
    sizes = {key: (TINY | sizes).get(key, value) for key, value in case.sizes.items()}
    return build(case.peer, phase, sizes, "cpu")


class Peers(unittest.TestCase):
    def setUp(self):
        torch.compiler.reset()
        # Traces and differentiates as on a GPU, but generates no code.
        self.enterContext(torch.compiler.set_stance(force_backend="aot_eager"))

    def run_all_phases(self, name, gradients, **sizes):
        for phase in CASES[name].phases:
            workload = tiny(name, phase, **sizes)
            tensors = workload.run()
            if phase == "fwd+bwd":
                self.assertEqual(len(tensors), gradients)
            for tensor in tensors:
                self.assertTrue(tensor.isfinite().all() and tensor.any())
            workload.verify()

    def test_runtime(self):
        self.run_all_phases("small_ops", 1)
        self.assertEqual(2 * tiny("rms_norm", "fwd+bwd").run().numel(), 5 * 4 * 4096)

    def test_attention(self):
        with mock.patch.object(attention, "BACKEND", SDPBackend.MATH):
            self.run_all_phases("attention_long", 3)
            self.run_all_phases("attention_mla", 3, kv_heads=4)

    def test_conv(self):
        self.run_all_phases("conv_stem", 2, side=16)
        self.run_all_phases("conv_depthwise", 3, side=8)
        training = tiny("resnet18", "step", side=64)
        for _ in range(3):
            training.run()
        training.verify()

    def test_mla(self):
        self.run_all_phases("mla_glue", 3, kv_heads=2)

    def test_ttt(self):
        self.run_all_phases("ttt_vision", 14)
        self.run_all_phases("ttt_lm", 9)

    def graphs_of_steps(self, name, **sizes):
        """Checks that the steps train."""
        graphs = []

        def count(graph, inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        with torch.compiler.set_stance(force_backend=count):
            workload = tiny(name, "step", **sizes)
            for _ in range(4):
                workload.run()
        self.assertEqual(workload.verify()["steps"], 4)
        self.assertRaisesRegex(RuntimeError, "no step", workload.verify)
        return len(graphs)

    def test_steps_train_and_compile_one_layer_of_each_type_and_the_loss(self):
        self.assertEqual(self.graphs_of_steps("llama_124m"), 2)
        self.assertEqual(self.graphs_of_steps("llama_1b_fp8"), 2)
        self.assertEqual(self.graphs_of_steps("qlora_long"), 2)
        self.assertEqual(self.graphs_of_steps("gemma3_1b", layers=12), 3)

    def test_qwen3_5_calls_fla_between_compiled_parts(self):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

        reference = inspect.unwrap(modeling.torch_chunk_gated_delta_rule)

        def kernel(*inputs, **options):
            inspect.signature(chunk_gated_delta_rule).bind(*inputs, **options)
            return reference(*inputs, **options)

        self.enterContext(
            mock.patch("fla.ops.gated_delta_rule.chunk_gated_delta_rule", kernel)
        )
        self.assertEqual(self.graphs_of_steps("qwen35_4b", layers=8), 6)

        workload = tiny("qwen35_4b", "step", layers=1)
        modeling.torch_chunk_gated_delta_rule = reference
        with torch.compiler.set_stance("force_eager"):
            self.assertRaisesRegex(RuntimeError, "FLA ran in 0 of 1", workload.run)

    def test_short_convolution(self):
        from peers.qlora import short_convolution

        x, weight = torch.randn(2, 5, 9), torch.randn(5, 4)
        whole = torch.conv1d(x, weight[:, None], padding=3, groups=5)
        wanted = torch.nn.functional.silu(whole[..., :9])
        torch.testing.assert_close(short_convolution(x, weight, None, "silu"), wanted)

    def test_a_step_that_does_not_train_is_refused(self):
        used, unused = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
        faults = ([used, unused], 0.1, "no gradient"), ([used], 0.0, "the loss went")
        for parameters, rate, message in faults:
            training = Training(used.sum, parameters, lr=rate)
            training.step()
            training.step()
            self.assertRaisesRegex(RuntimeError, message, training.verify)

    def test_timing_takes_the_median_and_survives_a_failed_capture(self):
        case, cuda = CASES["attention_long"], mock.MagicMock()
        cuda.max_memory_allocated.return_value = 3 << 20
        cuda.Event().elapsed_time.side_effect = itertools.cycle([9, 2, 2, 1])
        cuda.graph.side_effect = [mock.MagicMock(), RuntimeError("no capture")]
        workload = Workload(mock.Mock())
        with (
            mock.patch.object(
                timing, "torch", mock.Mock(cuda=cuda, backends=torch.backends)
            ),
            mock.patch.object(timing, "build", return_value=workload),
            mock.patch.object(tuning.Autotuner, "do_bench"),
        ):
            first, second = timing.time_case(case)[1].values()
        self.assertEqual((first.plain_ms, first.graph_ms, first.peak_mib), (2, 2, 3))
        self.assertEqual(
            (second.ms, second.graph_error), (2, "RuntimeError: no capture")
        )
        self.assertRegex(first.versions["cudnn"], r"^9\.\d+\.\d+$")

    def test_kda(self):
        from fla.ops.kda import chunk_kda
        from fla.ops.kda.naive import naive_recurrent_kda

        def batched(*inputs, **options):
            self.assertLessEqual(
                set(options), set(inspect.signature(chunk_kda).parameters)
            )
            return naive_recurrent_kda(*inputs)

        def packed(*inputs):
            rows = (x.unflatten(0, (len(inputs[-1]) - 1, -1)) for x in inputs[:-1])
            return [naive_recurrent_kda(*rows)[0].flatten(0, 1)]

        def by_head(q, k, v, g, *rest):
            return packed(q, k, v, g[:, :, None].expand_as(q), *rest)

        # The interpreter can run the kernels of neither peer.
        ops = mock.Mock(kimi_delta_attention=packed, gated_delta_net=by_head)
        cudnn = {"cudnn.linear_attention.ops": ops}
        with (
            mock.patch("fla.ops.kda.chunk_kda", batched),
            mock.patch.dict("sys.modules", cudnn),
        ):
            self.run_all_phases("kda_long", 5, length=192)
            self.run_all_phases("gdn_long", 5, length=192)

    def test_nsa(self):
        from peers import nsa

        def dense(q, k, v, block_mask, enable_gqa=False):
            t, u = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, block_mask.mask_mod(0, 0, t, u), enable_gqa=enable_gqa
            )

        # The interpreter has no bf16 and no clock, so kernels run in fp32, in their first variant.
        self.enterContext(mock.patch.object(nsa, "normal", lambda *s: torch.randn(s)))
        tuner, prune = tuning.Autotuner, tuning.Autotuner.prune_configs
        first = {"prune_configs": lambda *args: prune(*args)[:1]}
        self.enterContext(mock.patch.multiple(tuner, run=None, do_bench=None, **first))
        tuning.compile_share(0, 1)
        # FlexAttention has no backward on the CPU.
        with mock.patch.object(nsa, "flex_attention", dense):
            self.run_all_phases("nsa_g4", 8, length=64)
        blocks = tiny("nsa_select_g4", "fwd", length=64).run()
        self.assertEqual(blocks.shape, (1, 64, 1, 16))

    def test_typical_blocks(self):
        from peers import nsa

        blocks = nsa.typical_blocks(4096, 2)[0]
        self.assertEqual(blocks[130, 1].tolist(), [0, 1, 2] + [-1] * 13)
        last = blocks[-1, 0].tolist()
        self.assertEqual((last[0], last[-2:], len(set(last))), (0, [62, 63], 16))


if __name__ == "__main__":
    unittest.main()
