"""Convolution by cuDNN, and a training step of ResNet-18: fp32 masters, bf16 autocast, channels-last and compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .timing import median_ms
from .workload import Training, Workload, normal

torch.backends.cudnn.benchmark = True

Run = Callable[[], Sequence[Tensor]]


def cudnn(
    phase: str,
    batch: int,
    inputs: int,
    side: int,
    outputs: int,
    kernel: int,
    stride: int,
    padding: int,
    groups: int,
    bias: int,
) -> Workload:
    """All tensors are already in the layout that runs faster, which the first call finds."""
    result_side = (side + 2 * padding - kernel) // stride + 1

    def in_layout(layout: torch.memory_format) -> Run:
        x, weight, cotangent = (
            normal(*shape).contiguous(memory_format=layout)
            for shape in (
                (batch, inputs, side, side),
                (outputs, inputs // groups, kernel, kernel),
                (batch, outputs, result_side, result_side),
            )
        )
        shift = normal(outputs) if bias else None
        leaves = [t.requires_grad_() for t in (x, weight, shift) if t is not None]

        def run() -> Sequence[Tensor]:
            y = functional.conv2d(x, weight, shift, stride, padding, groups=groups)
            gradients: Sequence[Tensor] = torch.autograd.grad(y, leaves, cotangent)
            return gradients

        return run

    runs = [in_layout(torch.channels_last), in_layout(torch.contiguous_format)]
    on_gpu = torch.get_default_device().type == "cuda"

    def run() -> Sequence[Tensor]:
        if on_gpu and len(runs) > 1:
            runs[:] = [min(runs, key=median_ms)]
        return runs[0]()

    return Workload(run)


def normalised(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalised(inputs, outputs, 3, stride)
        self.second = normalised(outputs, outputs, 3, 1)
        self.shortcut = (
            normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(self.first(x).relu()) + self.shortcut(x))


def resnet18(phase: str, batch: int, side: int, classes: int) -> Workload:
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    model = nn.Sequential(
        normalised(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, classes),
    ).to(memory_format=torch.channels_last)
    images = normal(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(classes, (batch,))

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return functional.cross_entropy(model(x), targets)

    compiled = torch.compile(loss, dynamic=False, fullgraph=True)
    parameters: list[Tensor] = list(model.parameters())
    return Training(lambda: compiled(images, labels), parameters, lr=1e-3).workload()
