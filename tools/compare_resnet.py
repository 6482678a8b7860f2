"""Holds examples/resnet to PyTorch: its logits in fp32, and one training step in fp64.

It needs torch and safetensors, and huggingface_hub unless --weights is given. Each error is the largest absolute
difference of any element.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

Tensors = dict[str, Tensor]


class BasicBlock(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(residual + self.downsample(x))


def resnet18(weights: Path, dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(3, 64, 7, 2, 3, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(64))
    model.add_module("stem", nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)))
    for stage, (width, stride) in enumerate([(64, 1), (128, 2), (256, 2), (512, 2)], 1):
        blocks = BasicBlock(width // stride, width, stride), BasicBlock(width, width, 1)
        model.add_module(f"layer{stage}", nn.Sequential(*blocks))
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("fc", nn.Linear(512, 1000))
    model.load_state_dict(load_file(weights))
    return model.to(dtype)


def with_pytorch(weights: Path, batch: Tensors) -> Tensors:
    """What examples/resnet writes."""
    model = resnet18(weights, batch["images"].dtype)
    results = {"logits": model.eval()(batch["images"])}
    if "labels" in batch:
        logits = model.train()(batch["images"])
        results["loss"] = functional.cross_entropy(logits, batch["labels"])
        torch.autograd.backward(results["loss"])
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        results |= {f"grad.{name}": p.grad for name, p in model.named_parameters()}
        results |= {f"state.{name}": x for name, x in model.state_dict().items()}
    return results


def with_pullback(program: Path, weights: Path, batch: Tensors, device: str) -> Tensors:
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "batch"), Path(folder, "results")
        save_file(batch, given)
        command = [program.resolve(), weights, given, results, device]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return dict(load_file(results))


def agree(title: str, ours: Tensors, theirs: Tensors, tolerance: float) -> bool:
    shapes = [{name: x.shape for name, x in each.items()} for each in (ours, theirs)]
    if shapes[0] != shapes[1]:
        sys.exit(f"{title}: the names or the shapes of the results differ")
    errors: dict[str, list[Tensor]] = {}
    for name, expected in theirs.items():
        error = (ours[name].double() - expected.detach()).abs().max()
        errors.setdefault(name.partition(".")[0], []).append(error)
    worst = {kind: torch.stack(each).max().item() for kind, each in errors.items()}
    passed = all(error <= tolerance for error in worst.values())
    listed = ", ".join(f"{kind} {error:.1e}" for kind, error in worst.items())
    print(f"{'PASS' if passed else 'FAIL'} {title}, within {tolerance:.0e}: {listed}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="examples/resnet, built")
    parser.add_argument(
        "--weights", type=Path, help="default: those of timm/resnet18.a1_in1k"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="of the run in fp32"
    )
    arguments = parser.parse_args()
    weights = arguments.weights
    if weights is None:
        from huggingface_hub import hf_hub_download

        weights = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    torch.manual_seed(0)
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    passed = True
    for title, batch, device, tolerance in (
        ("fp32", {"images": images}, arguments.device, 1e-4),
        ("fp64", {"images": images.double(), "labels": labels}, "cpu", 1e-8),
    ):
        ours = with_pullback(arguments.program, weights, batch, device)
        theirs = with_pytorch(weights, batch)
        passed &= agree(f"{title} on {device}", ours, theirs, tolerance)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
