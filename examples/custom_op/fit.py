"""Finds snake's alpha with PyTorch's autograd and torch.compile.

Usage: PYTHONPATH=build/python python fit.py
"""

import sys

import torch
from snake.torch import snake, why_no_cuda


def loss_of(x: torch.Tensor, alpha: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = (snake(x, alpha) - y).square().mean()
    return loss


def main() -> int:
    device = "cpu" if why_no_cuda() else "cuda"
    torch.manual_seed(0)
    x = torch.randn(256, 4, device=device)
    truth = torch.tensor([0.7, 0.9, 1.2, 1.4], device=device)
    y = snake(x, truth)

    alpha = torch.ones(4, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([alpha], lr=0.02)
    compiled = torch.compile(loss_of)
    for _ in range(200):
        optimizer.zero_grad()
        torch.autograd.backward(compiled(x, alpha, y))
        optimizer.step()
    error = (alpha - truth).abs().max().item()
    print(f"alpha is within {error:.1e} of the truth, on {device}")
    return 0 if error < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
