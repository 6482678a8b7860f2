"""A pre-training step of a Llama with tied embeddings: fp32 masters, bf16 autocast, each layer and the loss compiled."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .rotary import tables, turn
from .workload import Training, Workload

EPS = 1e-5


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, EPS)


def matrix(outputs: int, inputs: int) -> Tensor:
    return torch.nn.Parameter(0.02 * torch.randn(outputs, inputs))


def gain(width: int) -> Tensor:
    return torch.nn.Parameter(torch.ones(width))


def projection(inputs: int, outputs: int) -> torch.nn.Linear:
    linear = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
    linear.weight = matrix(outputs, inputs)
    return linear


class Layer(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    def __init__(self, width: int, ffn: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = gain(width), gain(width)
        self.qkv, self.out = projection(width, 3 * width), projection(width, width)
        self.gate_up, self.down = projection(width, 2 * ffn), projection(ffn, width)


def layer(x: Tensor, w: Layer, cos: Tensor, sin: Tensor) -> Tensor:
    qkv = w.qkv(norm(x, w.attention_norm))
    q, k, v = qkv.unflatten(2, (3, -1, 2 * cos.size(2))).unbind(2)
    q, k = (torch.cat(turn(y.chunk(2, 3), cos, sin), 3) for y in (q, k))
    o = functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
    )
    x = x + w.out(o.transpose(1, 2).flatten(2))
    gate, up = w.gate_up(norm(x, w.mlp_norm)).chunk(2, 2)
    x = x + w.down(functional.silu(gate) * up)
    return x


def head(x: Tensor, gain: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    logits = functional.linear(norm(x, gain).flatten(0, 1), table)
    return functional.cross_entropy(logits, targets.flatten())


def pretraining(
    phase: str,
    batch: int,
    length: int,
    width: int,
    heads: int,
    ffn: int,
    layers: int,
    vocabulary: int,
    convert: Callable[[Layer], Layer] = lambda layer: layer,
) -> Workload:
    stack = [convert(Layer(width, ffn)) for _ in range(layers)]
    table, final_gain = matrix(vocabulary, width), gain(width)
    cos, sin = tables(length, width // heads)
    ids, targets = torch.randint(vocabulary, (2, batch, length))
    compiled_layer = torch.compile(layer, dynamic=False, fullgraph=True)
    compiled_head = torch.compile(head, dynamic=False, fullgraph=True)

    def loss() -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            x = functional.embedding(ids, table)
            for weights in stack:
                x = compiled_layer(x, weights, cos, sin)
            return compiled_head(x, final_gain, table, targets)

    parameters = [table, final_gain, *(p for w in stack for p in w.parameters())]
    return Training(loss, parameters, lr=3e-4).workload()


def pretraining_fp8(phase: str, **sizes: int) -> Workload:
    from torchao.float8 import convert_to_float8_training

    return pretraining(phase, convert=convert_to_float8_training, **sizes)
