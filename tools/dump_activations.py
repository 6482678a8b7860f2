#!/usr/bin/env python3
"""Save what each module of a transformers model gives for a text, in fp32, for `pullback probe --against`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", required=True, help="a folder or a hub name, not quantised"
    )
    parser.add_argument(
        "--prompt",
        default="The quick brown fox jumps over the lazy dog, 12 times a day.",
    )
    parser.add_argument("--out", required=True, help="the safetensors file to write")
    args = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(args.model)(
        args.prompt, return_tensors="pt"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(args.model).float().eval()
    tensors = {"ids": ids}

    def keeper(name: str) -> Callable[..., None]:
        def keep(_module: Any, _inputs: Any, result: Any) -> None:
            tensors[name] = (
                (result[0] if isinstance(result, tuple) else result)
                .contiguous()
                .clone()
            )

        return keep

    for name, module in model.named_modules():
        last = name.rpartition(".")[2]
        if last.isdigit() or last.endswith(
            ("embed_tokens", "norm", "_proj", "self_attn", "mlp", "lm_head")
        ):
            module.register_forward_hook(keeper(name))
    with torch.no_grad():
        model(ids, use_cache=False)
    save_file(tensors, args.out)


if __name__ == "__main__":
    main()
