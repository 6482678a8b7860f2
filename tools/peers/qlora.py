"""LoRA steps of transformers' models under PEFT, at their fastest: a bf16 base and adapters, each layer and the loss compiled."""

from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional
from transformers import (
    AutoModelForCausalLM,
    Gemma3TextConfig,
    PreTrainedConfig,
    Qwen2Config,
    Qwen3_5TextConfig,
)

from .workload import Training, Workload


def head(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Stands in for the model's own loss, which is not fused, and for Liger's, which waits for the GPU."""
    logits = functional.linear(hidden.flatten(0, 1), table)
    return functional.cross_entropy(logits.float(), targets.flatten())


def shared_keys(
    width: int, heads: int, kv_heads: int, ffn: int, layers: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
        "use_cache": False,
    }


def trained_adapters(model: torch.nn.Module) -> list[Tensor]:
    """Draws each B, as pullback's case does: a product with zeros draws less power, and runs faster."""
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, adapter in adapters.items():
        if "lora_B" in name:
            torch.nn.init.normal_(adapter, std=1e-3)
    return list(adapters.values())


def finetuning(
    config: PreTrainedConfig,
    batch: int,
    length: int,
    masks: dict[str, Tensor | None],
    after_forward: Callable[[], None] = lambda: None,
) -> Workload:
    """`masks` has one for each type of layer. Given none, transformers would read the positions back to look for packed rows."""
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    adapters = trained_adapters(model)
    for layer in model.model.layers:  # those of one type share their code
        layer.compile(dynamic=False)
    compiled_head = torch.compile(head, dynamic=False, fullgraph=True)
    ids, targets = torch.randint(config.vocab_size, (2, batch, length))

    def loss() -> Tensor:
        # With an input that wants a gradient, the first layer shares the others' code.
        embedded = model.model.embed_tokens(ids).requires_grad_()
        hidden = model.model(inputs_embeds=embedded, attention_mask=masks)
        after_forward()
        return compiled_head(hidden.last_hidden_state, model.lm_head.weight, targets)

    return Training(loss, adapters, lr=2e-4, weight_decay=0).workload()


def qwen2_config(**sizes: int) -> Qwen2Config:
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return Qwen2Config(**shared_keys(**sizes), rope_parameters=rope)


def qwen2(phase: str, batch: int, length: int, **sizes: int) -> Workload:
    return finetuning(qwen2_config(**sizes), batch, length, {"full_attention": None})


def gemma3(
    phase: str, batch: int, length: int, size: int, window: int, **sizes: int
) -> Workload:
    config = Gemma3TextConfig(
        **shared_keys(**sizes), head_dim=size, sliding_window=window
    )
    band = torch.ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - window)
    return finetuning(
        config, batch, length, {"full_attention": None, "sliding_attention": band}
    )


def short_convolution(
    x: Tensor, weight: Tensor, bias: None, activation: str, **unused: object
) -> Tensor:
    """Stands in for the package causal-conv1d. The compiler makes it one kernel, which it does not for `conv1d`."""
    assert bias is None and activation == "silu"
    length, taps = x.size(2), weight.size(1)
    padded = functional.pad(x.mT, (0, 0, taps - 1, 0))
    terms = [padded[:, i : i + length] * weight[:, i] for i in range(taps)]
    return functional.silu(sum(terms[1:], terms[0])).mT


def qwen3_5(
    phase: str,
    batch: int,
    length: int,
    size: int,
    key_heads: int,
    value_heads: int,
    state_size: int,
    **sizes: int,
) -> Workload:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    config = Qwen3_5TextConfig(
        **shared_keys(**sizes),
        head_dim=size,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=state_size,
        linear_value_head_dim=state_size,
    )
    calls = 0

    def delta_rule(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **unused: object
    ) -> object:
        nonlocal calls
        calls += 1
        return chunk_gated_delta_rule(
            q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True
        )

    def check_calls() -> None:
        nonlocal calls
        layers = config.layer_types.count("linear_attention")
        if calls != layers:
            raise RuntimeError(f"FLA ran in {calls} of {layers} layers")
        calls = 0

    # In a compiled layer, transformers' own choice can fall to its reference loop.
    modeling.torch_chunk_gated_delta_rule = torch.compiler.disable(delta_rule)
    modeling.causal_conv1d_fn = short_convolution
    masks: dict[str, Tensor | None] = {"full_attention": None, "linear_attention": None}
    return finetuning(config, batch, length, masks, check_calls)
