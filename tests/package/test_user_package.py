"""The package that examples/custom_op builds, alone and beside pullback's own. Both must be on the path."""

import subprocess
import sys
import unittest

import pullback.torch as pb
import snake.torch as ours
import torch
from torch._inductor import config as inductor

# As in tests/python/support.py: the ops are opaque to the compiler, so it need not probe the CPU.
inductor.cpp.vec_isa_ok = False
inductor.cpp_cache_precompile_headers = False

DEVICE = "cpu" if ours.why_no_cuda() else "cuda"


def reference(x, alpha, eps=1e-9):
    return x + torch.sin(alpha * x) ** 2 / (alpha + eps)


def inputs(rows=5):
    torch.manual_seed(rows)
    made = torch.randn(rows, 7, device=DEVICE), torch.rand(7, device=DEVICE) + 0.5
    return [x.requires_grad_() for x in made]


class UserPackage(unittest.TestCase):
    def assert_same(self, function, expected, arguments):
        results = []
        for f in function, expected:
            y = f(*arguments)
            results.append((y, torch.autograd.grad(y.square().sum(), arguments)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    def test_values_and_gradients(self):
        self.assert_same(
            lambda x, alpha: ours.snake(x, alpha, eps=0.1),
            lambda x, alpha: reference(x, alpha, 0.1),
            inputs(),
        )

    def test_second_derivatives(self):
        arguments = [x.detach().cpu().double().requires_grad_() for x in inputs(2)]
        self.assertTrue(torch.autograd.gradgradcheck(ours.snake, arguments))

    def test_both_packages_in_one_graph(self):
        def mixed(x, alpha):
            return ours.snake(pb.tanh(ours.snake(x, alpha)), alpha)

        def expected(x, alpha):
            return reference(torch.tanh(reference(x, alpha)), alpha)

        self.assert_same(mixed, expected, inputs())
        compiled = torch.compile(mixed, fullgraph=True, dynamic=True)
        for rows in 5, 9:
            self.assert_same(compiled, expected, inputs(rows))

    def test_it_has_only_its_own_ops_with_their_comments_and_errors(self):
        self.assertFalse(hasattr(ours, "tanh") or hasattr(pb, "snake"))
        self.assertIn("Ziyin", ours.snake.__doc__)
        with self.assertRaisesRegex(ValueError, "snake: eps must not be negative"):
            ours.snake(*inputs(), eps=-1)

    def test_the_runtimes_share_nothing(self):
        ours.set_option("tf32", 1)
        self.addCleanup(ours.set_option, "tf32", 0)
        self.assertEqual((ours.get_option("tf32"), pb.get_option("tf32")), (1, 0))
        command = ["nm", "-Dj", "--defined-only", sys.modules["snake._native"].__file__]
        self.assertEqual(subprocess.check_output(command), b"PyInit__native\n")

    def test_it_does_not_need_pullback(self):
        program = (
            "import sys; sys.modules['pullback'] = None\n"
            "import torch; from snake.torch import snake\n"
            "print(snake(torch.zeros(1, 2), torch.ones(2)).tolist())"
        )
        printed = subprocess.check_output([sys.executable, "-B", "-c", program])
        self.assertEqual(printed, b"[[0.0, 0.0]]\n")
