"""fp8 against PyTorch's own e4m3."""

import pullback.torch as pb
import torch
from support import TestCase


def rounded(x, dim):
    scale = (x.abs().amax(dim, keepdim=True).double() / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


class Fp8(TestCase):
    def test_every_bf16_up_to_448_rounds_as_in_pytorch(self) -> None:
        x = torch.arange(0x43E1, dtype=torch.int16).view(torch.bfloat16)
        x = torch.cat([x, -x]).to(self.device)
        wanted = x.to(torch.float8_e4m3fn).bfloat16()
        self.assertTrue(torch.equal(pb.fake_quantize(x, value="fp8_rows"), wanted))

    def test_all_three_products_take_rounded_operands(self) -> None:
        if self.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            self.skipTest("this card has no fp8")
        shapes = (24, 32), (48, 32), (24, 48)
        x, w, g = (torch.randn(s, device=self.device).bfloat16() for s in shapes)
        qx, qw, qg = rounded(x, 1), rounded(w, (0, 1)), rounded(g, 1)
        leaves = x.requires_grad_(), w.requires_grad_()
        y = pb.stacked_linear(x, [w], out_features=[48], fp8=True)
        results = y, *torch.autograd.grad(y, leaves, g)
        for got, wanted in zip(results, (qx @ qw.T, qg @ qw, qg.T @ qx), strict=True):
            self.assertLess(((got - wanted).norm() / wanted.norm()).item(), 8e-3)
