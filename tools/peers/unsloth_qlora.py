"""A QLoRA step under Unsloth, at its fastest: no gradient checkpointing, and no trainer around the step."""

import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from .workload import Training, Workload


def save_random_qwen2(folder: str, **sizes: int) -> None:
    """Unsloth loads only folders, and they must have a tokenizer."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, Qwen2ForCausalLM

    from .qlora import qwen2_config

    Qwen2ForCausalLM(qwen2_config(**sizes)).bfloat16().save_pretrained(folder)
    tokens = Tokenizer(models.BPE({"<pad>": 0, "<eos>": 1, "a": 2}, []))
    PreTrainedTokenizerFast(
        tokenizer_object=tokens, pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained(folder)


def qwen2(phase: str, batch: int, length: int, **sizes: int) -> Workload:
    # Unsloth reads these as it is imported, which must be before transformers.
    cache = Path(tempfile.gettempdir()) / f"unsloth_compiled_cache_{os.getuid()}"
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(cache))
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_OFFLINE": "1"}
    with torch.device("cpu"):
        from unsloth import FastLanguageModel

    with tempfile.TemporaryDirectory() as folder:
        save_random_qwen2(folder, **sizes)
        with torch.device("cpu"):  # it places the model itself
            base, _ = FastLanguageModel.from_pretrained(
                folder,
                max_seq_length=length,
                dtype=torch.bfloat16,
                load_in_4bit=True,
                use_gradient_checkpointing=False,
            )
            model = FastLanguageModel.get_peft_model(
                base, r=16, lora_alpha=32, use_gradient_checkpointing=False
            )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=False)
    from .qlora import trained_adapters

    ids = torch.randint(sizes["vocabulary"], (batch, length))

    def loss() -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            mean: Tensor = model(input_ids=ids, labels=ids).loss
        return mean

    return Training(loss, trained_adapters(model), lr=2e-4, weight_decay=0).workload()
