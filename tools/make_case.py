#!/usr/bin/env python3
"""Make a family's test case from a folder with a small config.json and a tokenizer.

It draws weights if the folder has none, and adds transformers' answers to expected.json.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEXTS = [
    "A layer reads the tokens before it, and the loss says how well.",
    "Un café à côté:  naïve Straße, 東京 42",
    "The window moves on;\n\n    the first token falls out of it, and then the second.",
]
EDGES = ["", " the", "  the\tend ", "a▁b, 🙂"]
PROMPT = "The loss is"


def draw_weights(folder: Path) -> None:
    """They are far larger than a new model's, so that every part shows in the loss."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = {}
    for name, weight in model.named_parameters():
        mean = 1 if name.endswith("norm.weight") else 0
        weights[name] = (mean + 0.2 * torch.randn_like(weight)).bfloat16()
    for name in sorted(model.state_dict().keys() & dict(model.named_buffers())):
        weights[name] = (0.5 + torch.rand_like(model.get_buffer(name))).bfloat16()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def answers(folder: Path, texts: list[str]) -> dict[str, Any]:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).eval()

    def losses(ids: list[int]) -> torch.Tensor:
        row = torch.tensor(ids)
        logits = model(row[None, :-1]).logits[0]
        return torch.nn.functional.cross_entropy(logits, row[1:], reduction="none")

    def scored(text: str) -> dict[str, Any]:
        ids = tokenizer.encode(text)
        each = losses(ids)
        rounded = [round(loss, 6) for loss in each.tolist()]
        return {
            "text": text,
            "ids": ids,
            "loss": each.mean().item(),
            "token_losses": rounded,
        }

    def encoded(text: str) -> dict[str, Any]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        return {"text": text, "ids": ids, "decoded": tokenizer.decode(ids)}

    prompt = tokenizer.encode(PROMPT)
    drawn: list[int] = []
    for _ in range(12):
        drawn.append(int(model(torch.tensor([prompt + drawn])).logits[0, -1].argmax()))
    ended = [tokenizer.encode(text) + [tokenizer.eos_token_id] for text in texts]
    step = torch.cat([losses(ids) for ids in ended]).mean()
    weights = list(model.parameters())  # a vision tower's get zeros
    gradients = torch.autograd.grad(step, weights, materialize_grads=True)
    return {
        "texts": [scored(text) for text in texts],
        "greedy": {"prompt": PROMPT, "prompt_ids": prompt, "ids": drawn},
        "step_loss": step.item(),
        "grad_norm": torch.cat([g.flatten() for g in gradients]).norm().item(),
        "encodings": [encoded(text) for text in EDGES],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        if not (folder / "model.safetensors").exists():
            draw_weights(folder)
        file = folder / "expected.json"
        kept = json.loads(file.read_text()) if file.exists() else {}
        texts = [one["text"] for one in kept.get("texts", [])] or TEXTS
        expected = answers(folder, texts) | kept
        lines = (f' "{key}": {json.dumps(value)}' for key, value in expected.items())
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
