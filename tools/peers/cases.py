"""The cases that are compared, in the order of the table. Their sizes repeat those of `pullback bench`."""

from dataclasses import dataclass, field, replace

FORWARD, BOTH, STEP = "fwd", "fwd+bwd", "step"


@dataclass(frozen=True)
class Peer:
    name: str
    builder: str  # "module.function" in this package: takes a phase and the sizes, and returns a Workload
    packages: tuple[str, ...] = ("torch", "triton")  # whose versions are recorded
    note: str = ""
    faster: str = (
        ""  # a better peer that is not run, since it cannot simply be installed
    )
    is_bound: bool = False  # does not compute the op, so it is no rival


@dataclass(frozen=True)
class Case:
    name: str  # of `pullback bench`; a further peer of that case follows a slash
    phases: tuple[str, ...]
    peer: Peer | None
    sizes: dict[str, int] = field(default_factory=dict)
    warm_shares: int = 0  # how many processes divide its compilation between them
    warm_sizes: dict[str, int] = field(default_factory=dict)  # same code, less memory
    forward_peer: Peer | None = None  # if another is the fastest in the forward alone

    @property
    def benchmark(self) -> str:
        return self.name.partition("/")[0]

    def by_peer(self) -> list["Case"]:
        """The case in parts, each with one peer for all its phases."""
        if not self.forward_peer:
            return [self]
        rest = tuple(phase for phase in self.phases if phase != FORWARD)
        return [
            replace(self, phases=phases, peer=peer, forward_peer=None)
            for phases, peer in (((FORWARD,), self.forward_peer), (rest, self.peer))
        ]


EAGER = Peer("PyTorch, eager", "runtime.small_ops", ("torch",))
COPY = Peer(
    "a copy of the same bytes",
    "runtime.copy",
    ("torch",),
    note="A copy computes nothing: it shows what the card's memory allows.",
    is_bound=True,
)
CUDNN = Peer("cuDNN", "attention.cudnn", ("torch", "cudnn"))
CUDNN_CONV = Peer(
    "cuDNN",
    "conv.cudnn",
    CUDNN.packages,
    note="cuDNN's tensors are already in its faster layout. pullback's times include copying x and the cotangent to channels-last.",
)
RESNET = Peer("torch.compile", "conv.resnet18", ("torch", "triton", "cudnn"))
MLA = Peer(
    "torch.compile",
    "mla.glue",
    faster="Megatron-LM's Triton kernels",
)
FLA = ("torch", "triton", "fla-core")
BOUNDED_DECAY = "The KDA peers need g >= -5; pullback takes any g."
FLA_KDA = Peer("FLA, fastest mode", "kda.fla", FLA, BOUNDED_DECAY)
CUDNN_KDA = Peer(
    "cuDNN", "kda.cudnn", ("torch", "nvidia-cudnn-frontend"), BOUNDED_DECAY
)
CUDNN_GDN = Peer("cuDNN", "kda.cudnn_gdn", CUDNN_KDA.packages)
SHORT_TUNING = "FLA's kernels are tuned over a shortened list of variants."
NSA = Peer(
    "FLA's selection + FlexAttention",
    "nsa.three_branches",
    FLA,
    faster="the selection kernels of XunhaoLai/native-sparse-attention-triton",
    note=SHORT_TUNING,
)
NSA_SELECT = Peer("FLA", "nsa.select", FLA, SHORT_TUNING)
TTT = Peer("torch.compile", "ttt.chunked")
TTT_LM = Peer(
    "torch.compile",
    "ttt.chunked",
    faster="LaCT's Triton kernels",
)
LLAMA = Peer("torch.compile", "llama.pretraining")
TORCHAO = Peer(
    "torchao's fp8, compiled",
    "llama.pretraining_fp8",
    (*LLAMA.packages, "torchao"),
    note="torchao has its default recipe, one scale for each tensor. Both sides keep the output head in bf16.",
)
UNSLOTH = Peer(
    "Unsloth, NF4",
    "unsloth_qlora.qwen2",
    ("torch", "triton", "transformers", "peft", "unsloth", "bitsandbytes"),
    note="Unsloth runs without gradient checkpointing, on PyTorch's attention unless xformers or FlashAttention is installed.",
)
PEFT = Peer(
    "PEFT, unquantised, compiled",
    "qlora.qwen2",
    ("torch", "triton", "transformers", "peft"),
    note="pullback's base is NF4. The peer's is bf16, which is faster than bitsandbytes' NF4 and takes more memory.",
)
PEFT_GEMMA = replace(
    PEFT,
    builder="qlora.gemma3",
    faster="windowed attention in FlashAttention or FlexAttention",
)
PEFT_FLA = replace(
    PEFT,
    name="PEFT with FLA, unquantised, compiled",
    builder="qlora.qwen3_5",
    packages=(*PEFT.packages, "fla-core"),
)

QWEN2_1_5B = {"width": 1536, "heads": 12, "kv_heads": 2, "ffn": 8960}
QWEN2_1_5B |= {"layers": 28, "vocabulary": 151936}


def _sizes(names: str, *values: int) -> dict[str, int]:
    return dict(zip(names.split(), values, strict=True))


def _attention(name: str, phases: tuple[str, ...], *values: int) -> Case:
    names = "batch length heads kv_heads key_size value_size"
    return Case(name, phases, CUDNN, _sizes(names, *values))


def _kda(name: str, phases: tuple[str, ...], shares: int, *values: int) -> Case:
    sizes = _sizes("batch length heads size", *values)
    forward_peer = FLA_KDA if FORWARD in phases else None
    return Case(name, phases, CUDNN_KDA, sizes, shares, forward_peer=forward_peer)


def _nsa(name: str, phases: tuple[str, ...], peer: Peer, *values: int) -> Case:
    return Case(name, phases, peer, _sizes("length heads kv_heads size", *values), 1)


def _ttt(name: str, peer: Peer, *values: int) -> Case:
    names = "batch length context size chunk"
    return Case(name, (BOTH,), peer, _sizes(names, *values), 1)


def _conv(name: str, *values: int) -> Case:
    names = "batch inputs side outputs kernel stride padding groups bias"
    return Case(name, (BOTH,), CUDNN_CONV, _sizes(names, *values))


def _step(name: str, peer: Peer, model: dict[str, int], *values: int) -> Case:
    sizes = model | _sizes("batch length", *values)
    return Case(name, (STEP,), peer, sizes, 1, {"layers": 1})


_LLAMA_124M = _sizes("width heads ffn layers vocabulary", 768, 12, 2048, 12, 50304)
_LLAMA_1B = _sizes("width heads ffn layers vocabulary", 2048, 16, 5632, 20, 32768)
_DECODER = "width heads kv_heads size ffn layers vocabulary"
_GEMMA3_1B = _sizes(_DECODER, 1152, 4, 1, 256, 6912, 26, 262144)
_GEMMA3_1B |= _sizes("window batch length", 512, 4, 2048)
_QWEN35_4B = _sizes(_DECODER, 2560, 16, 4, 256, 9216, 32, 248320)
_QWEN35_4B |= _sizes(
    "key_heads value_heads state_size batch length", 16, 32, 128, 4, 2048
)
_GDN = _sizes("batch length heads size", 2, 8192, 32, 128)
_GLUE = _sizes("batch length heads kv_heads", 8, 4096, 80, 16)
_GLUE |= _sizes("plain rotary value_size", 128, 64, 128)

CASES = {
    case.name: case
    for case in (
        _step("llama_124m", LLAMA, _LLAMA_124M, 16, 1024),
        _step("llama_124m_fp8", LLAMA, _LLAMA_124M, 16, 1024),
        _step("llama_124m_fp8/torchao", TORCHAO, _LLAMA_124M, 16, 1024),
        _step("llama_1b", LLAMA, _LLAMA_1B, 8, 2048),
        _step("llama_1b_fp8", TORCHAO, _LLAMA_1B, 8, 2048),
        _step("qlora_long", PEFT, QWEN2_1_5B, 4, 2048),
        _step("qlora_long/unsloth", UNSLOTH, QWEN2_1_5B, 4, 2048),
        _step("qlora_long_fp8", PEFT, QWEN2_1_5B, 4, 2048),
        _step("qlora_short", PEFT, QWEN2_1_5B, 1, 512),
        _step("qlora_short/unsloth", UNSLOTH, QWEN2_1_5B, 1, 512),
        # Warming needs a layer of each type. Six processes cannot each hold the logits.
        Case("gemma3_1b", (STEP,), PEFT_GEMMA, _GEMMA3_1B, 1, {"layers": 6}),
        Case(
            "qwen35_4b",
            (STEP,),
            PEFT_FLA,
            _QWEN35_4B,
            6,
            {"layers": 4, "vocabulary": 1024},
        ),
        Case("hybrid_500m", (STEP,), None),
        _attention("attention_gqa", (BOTH,), 4, 2048, 12, 2, 128, 128),
        _attention("attention_long", (FORWARD, BOTH), 2, 8192, 16, 16, 128, 128),
        _attention("attention_d64", (BOTH,), 16, 1024, 12, 12, 64, 64),
        _attention("attention_mla", (BOTH,), 2, 4096, 16, 16, 192, 128),
        Case("mla_glue", (FORWARD, BOTH), MLA, _GLUE, 1),
        _kda("kda_long", (FORWARD, BOTH), 5, 2, 8192, 32, 128),
        _kda("kda_short", (BOTH,), 1, 8, 2048, 16, 128),
        _kda("kda_row", (BOTH,), 1, 1, 32768, 8, 128),
        Case("gdn_long", (BOTH,), CUDNN_GDN, _GDN, 1),
        _nsa("nsa_g16", (FORWARD, BOTH), NSA, 32768, 64, 4, 128),
        _nsa("nsa_g4", (FORWARD, BOTH), NSA, 32768, 32, 8, 128),
        _nsa("nsa_select_g16", (FORWARD,), NSA_SELECT, 32768, 64, 4, 128),
        _nsa("nsa_select_g4", (FORWARD,), NSA_SELECT, 32768, 32, 8, 128),
        _ttt("ttt_vision", TTT, 192, 256, 64, 64, 64),
        _ttt("ttt_long", TTT, 96, 4096, 64, 64, 256),
        _ttt("ttt_lm", TTT_LM, 16, 16384, 0, 256, 2048),
        Case(
            "resnet18", (STEP,), RESNET, _sizes("batch side classes", 256, 224, 1000), 1
        ),
        _conv("conv_stem", 256, 3, 224, 64, 7, 2, 3, 1, 0),
        _conv("conv_3x3_c64", 256, 64, 56, 64, 3, 1, 1, 1, 0),
        _conv("conv_3x3_c256", 256, 256, 14, 256, 3, 1, 1, 1, 0),
        _conv("conv_strided", 256, 128, 28, 256, 3, 2, 1, 1, 0),
        _conv("conv_1x1", 256, 1024, 14, 256, 1, 1, 0, 1, 0),
        _conv("conv_patch4", 128, 3, 224, 96, 4, 4, 0, 1, 1),
        _conv("conv_patch2", 128, 192, 28, 384, 2, 2, 0, 1, 1),
        _conv("conv_depthwise", 128, 96, 56, 96, 7, 1, 3, 96, 1),
        Case("small_ops", (BOTH,), EAGER, _sizes("size links", 64, 500)),
        Case("rms_norm", (BOTH,), COPY, _sizes("rows columns passes", 32768, 4096, 5)),
        Case("swiglu", (BOTH,), COPY, _sizes("rows columns passes", 16384, 8960, 8)),
    )
}
