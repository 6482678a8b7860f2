"""Kimi Delta Attention and Gated DeltaNet, by flash-linear-attention and by cuDNN. Each builder imports its own package alone."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from .workload import Evidence, Workload, agreement, differentiated, normal

LOWEST_GATE = -5  # below this, the kernels of both overflow


def new_layer_gates(batch: int, length: int, heads: int, size: int) -> Tensor:
    rate = 1 + 15 * torch.rand(heads, 1)
    step = 1e-3 * torch.exp(math.log(100) * torch.rand(heads, size))
    logits = torch.randn(batch, length, heads, size) + step.expm1().log()
    return (-rate * softplus(logits)).clamp_min(LOWEST_GATE)


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The definition, for the tokens of one head."""
    state, outputs = q.new_zeros(q.size(1), v.size(1)), []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None]
        state = state + torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        outputs.append(q[t] @ state)
    return torch.stack(outputs) / math.sqrt(q.size(1))


def workload(
    phase: str,
    mix: Callable[..., list[Tensor]],
    beta: torch.dtype,
    *shape: int,
    decays: int,
) -> Workload:
    """`decays` is how many each head has."""
    q, k = (normalize(normal(*shape), dim=3) for _ in range(2))
    rates = normal(*shape[:3]).sigmoid().to(beta)
    batch, length, heads, _ = shape
    inputs = q, k, normal(*shape), new_layer_gates(batch, length, heads, decays), rates

    def verify() -> Evidence:
        corner = -1, slice(160), -1
        wanted = recurrence(*(x[corner].float() for x in inputs))
        return agreement(mix(*inputs)[0][corner], wanted)

    return Workload(differentiated(phase, mix, inputs), verify)


def fla(phase: str, batch: int, length: int, heads: int, size: int) -> Workload:
    from fla.ops.kda import chunk_kda

    def mix(*leaves: Tensor) -> list[Tensor]:
        return [chunk_kda(*leaves, safe_gate=True)[0]]

    return workload(phase, mix, torch.bfloat16, batch, length, heads, size, decays=size)


def packed(
    phase: str, op: Callable[..., list[Tensor]], *shape: int, decays: int
) -> Workload:
    """For cuDNN, which takes the rows end to end."""
    batch, length = shape[:2]
    offsets = length * torch.arange(batch + 1, dtype=torch.int32)

    def mix(*leaves: Tensor) -> list[Tensor]:
        o = op(*(x.flatten(0, 1).squeeze(-1) for x in leaves), offsets)[0]
        return [o.unflatten(0, (batch, length))]

    # Its Hopper backward takes beta in fp32 alone.
    return workload(phase, mix, torch.float32, *shape, decays=decays)


def cudnn(phase: str, batch: int, length: int, heads: int, size: int) -> Workload:
    from cudnn.linear_attention.ops import kimi_delta_attention

    return packed(phase, kimi_delta_attention, batch, length, heads, size, decays=size)


def cudnn_gdn(phase: str, batch: int, length: int, heads: int, size: int) -> Workload:
    from cudnn.linear_attention.ops import gated_delta_net

    return packed(phase, gated_delta_net, batch, length, heads, size, decays=1)
