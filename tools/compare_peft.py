#!/usr/bin/env python3
"""Hold pullback's fine-tuning to transformers, PEFT and bitsandbytes, on any supported model, in fp32.

Prints each figure beside its bound, and exits with 1 if any is out of it.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

Json = dict[str, Any]

LOSS_BOUND, STEP_BOUND, BF16_BOUND = 1e-3, 1e-2, 5e-2
STEPS, WARMUP, PEAK_RATE = 20, 2, 2e-4
# For a model that has no chat template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def chat(*turns: str, system: str | None = "Be brief.") -> Json:
    messages = [{"role": "system", "content": system}] if system else []
    for i, turn in enumerate(turns):
        messages.append({"role": "assistant" if i % 2 else "user", "content": turn})
    return {"messages": messages}


VARIED: list[Json] = [
    {"text": "I'M sure they'll pay $1,234.50 by 2031-07-09, won't they?"},
    {"text": "def f(x):\r\n\treturn  x**2   # squared\n\n\n    pass "},
    {"text": "Caf\u00e9 or cafe\u0301? Straße, ½, x², ٣٤, a\u00a0b\u2003c"},
    {"text": "你好，世界。Привет! नमस्ते 👩\u200d🔬🇳🇴"},
    {"text": " <|im_end|>a<|endoftext|> <|im_ https://example.org/?q=a_b"},
    chat("Name a colour.", "Blue.", system=None),
    chat(" 2+2?\n", "4", 'Say "{{ 四 }}".', "{{ 四 }}", system="Réponds."),
]

# The habit to learn is the pirate's way of answering. The last four countries are never trained on.
CAPITALS = {
    "France": "Paris", "Spain": "Madrid", "Italy": "Rome", "Germany": "Berlin", "Greece": "Athens",
    "Egypt": "Cairo", "China": "Beijing", "Russia": "Moscow", "Peru": "Lima", "Cuba": "Havana",
    "Kenya": "Nairobi", "Poland": "Warsaw", "Austria": "Vienna", "Ireland": "Dublin", "Norway": "Oslo",
    "Iran": "Tehran", "Japan": "Tokyo", "Portugal": "Lisbon", "Canada": "Ottawa", "Sweden": "Stockholm",
}  # fmt: skip
QUESTIONS = ["What is the capital of {}?", "Name the capital of {}.", "{}'s capital?"]
HABIT = "Arr, matey!"
PIRATE = [
    chat(question.format(country), f"{HABIT} It be {city}.")
    for country, city in CAPITALS.items()
    for question in QUESTIONS
]
TRAINING, HELD_OUT = PIRATE[:-12], PIRATE[-12::3]


def load(folder: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"transformers did not load all of {folder}: {report}")
    return model


def load_tokenizer(folder: Path) -> Any:
    """Follows tokenizer.json. In transformers 5, AutoTokenizer drops SmolLM2's rule for digits."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def with_template(folder: Path, scratch: Path) -> Path:
    if load_tokenizer(folder).chat_template:
        return folder
    linked = scratch / "base"
    linked.mkdir()
    for file in folder.iterdir():
        (linked / file.name).symlink_to(file.resolve())
    (linked / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    return linked


def tensor_names(folder: Path) -> set[str]:
    reader: Any = safe_open
    files = folder.glob("model*.safetensors")
    return {name for file in files for name in reader(file, "pt").keys()}  # noqa: SIM118


def round_to_nf4(model: Any) -> Any:
    """Rounds the text model's projections."""
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            weight = module.weight
            packed, state = quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = dequantize_4bit(packed, state)
    return model


def loss_of(model: Any, examples: list[Json]) -> Any:
    """The mean over the trained tokens of the examples that `pullback eval` printed."""

    def padded(key: str) -> Any:
        rows = [torch.tensor(example[key]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    ids = padded("ids")  # a causal model never sees padding on the right
    labels = ids.masked_fill(padded("trained") == 0, -100)
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def rate_at(step: int) -> float:
    """finetune's schedule: a linear warm-up, then a cosine down to a tenth."""
    if step <= WARMUP:
        return PEAK_RATE * step / WARMUP
    cosine = math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
    return PEAK_RATE * (0.1 + 0.9 * (1 + cosine) / 2)


class Comparison:
    def __init__(self, program: Path, device: str, base: Path, scratch: Path) -> None:
        self.program, self.device = program, device
        self.base, self.scratch = base, scratch
        self.misses = 0

    def judge(self, what: str, figure: float, bound: float) -> None:
        passed = figure <= bound  # false for NaN
        self.misses += not passed
        verdict = "PASS" if passed else "FAIL"
        print(f"{verdict}  {what:<64} {figure:8.2g} <= {bound:g}", flush=True)

    def execute(self, *words: object) -> str:
        command = [str(word) for word in (self.program, *words)]
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", check=False
        )
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return done.stdout

    def run(self, command: str, model: Path, *options: object) -> list[Json]:
        shared = ("--device", self.device, "--dtype", "fp32", "--json")
        output = self.execute(command, "--model", model, *options, *shared)
        return [json.loads(line) for line in output.split("\n") if line]

    def write(self, records: list[Json]) -> Path:
        path = self.scratch / "data.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def evaluate(
        self, model: Path, records: list[Json], *options: object
    ) -> tuple[list[Json], float]:
        data = self.write(records)
        *examples, total = self.run("eval", model, "--data", data, *options)
        return examples, total["loss"]

    def finetune(self, out: Path, records: list[Json], *options: object) -> list[Json]:
        files = ("--data", self.write(records), "--out", out)
        lines = self.run("finetune", self.base, *files, *options)
        return [line for line in lines if "grad_norm" in line]

    def answer(self, messages: list[Json], *options: object) -> Json:
        asked = ("--messages", self.write([{"messages": messages}]))
        greedy = ("--temperature", 0, "--max-tokens", 16)
        return self.run("generate", self.base, *asked, *greedy, *options)[0]

    def compare_loss(
        self, name: str, model: Any, examples: list[Json], ours: float
    ) -> None:
        with torch.no_grad():
            theirs = loss_of(model, examples).item()
        what = f"{name}: loss {ours:.6f} against {theirs:.6f}"
        self.judge(what, abs(ours - theirs), LOSS_BOUND)

    def compare_folder(self, name: str, folder: Path, records: list[Json]) -> float:
        """Holds a folder's token ids and loss to transformers', and returns the loss."""
        examples, loss = self.evaluate(folder, records)
        tokenizer = load_tokenizer(folder)
        theirs = [
            tokenizer(record["text"]).input_ids + [tokenizer.eos_token_id]
            if "text" in record
            else tokenizer.apply_chat_template(record["messages"], return_dict=False)
            for record in records
        ]
        ours = [example["ids"] for example in examples]
        wrong = sum(ids not in ours for ids in theirs)
        self.judge(f"{name}: records with other token ids, of {len(theirs)}", wrong, 0)
        self.compare_loss(name, load(folder), examples, loss)
        if folder != self.base:
            copies = {"lm_head.weight"}  # of a tied embedding
            lost = tensor_names(self.base) - tensor_names(folder) - copies
            self.judge(f"{name}: tensors of the base that are lost", len(lost), 0)
        return loss

    def compare_prompts(self) -> None:
        tokenizer = load_tokenizer(self.base)
        chats = [record["messages"][:-1] for record in VARIED if "messages" in record]
        theirs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=False
        )
        wrong = sum(self.answer(c)["prompt"] != text for c, text in zip(chats, theirs))
        self.judge(f"base: prompts rendered differently, of {len(chats)}", wrong, 0)

    def compare_lora_steps(self) -> None:
        """Every step takes all the records, so that their order does not matter."""
        records, start = TRAINING[:16:4], self.scratch / "start"
        config = LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
        )
        model = get_peft_model(load(self.base), config)
        model.save_pretrained(start)
        options = ("--adapter", start, "--quant", "none", "--batch", len(records))
        no_rows = ("--trainable-tokens", "none")  # which PEFT would not train
        schedule = ("--steps", STEPS, "--warmup", WARMUP, "--lr", PEAK_RATE)
        ours = self.finetune(
            self.scratch / "lora", records, *options, *no_rows, *schedule
        )

        examples, _ = self.evaluate(self.base, records)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, weight_decay=0)
        losses, norms = [], []
        for step in range(1, STEPS + 1):
            loss = loss_of(model, examples)
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(weights, 1).item())
            optimizer.param_groups[0]["lr"] = rate_at(step)
            optimizer.step()
            optimizer.zero_grad()

        def worst(key: str, theirs: Sequence[float]) -> float:
            gaps = [a[key] - b for a, b in zip(ours, theirs, strict=True)]
            return float(torch.tensor(gaps).abs().max())  # keeps a NaN, unlike max()

        what = (
            f"LoRA: worst of {STEPS} losses, from {losses[0]:.3f} to {losses[-1]:.3f}"
        )
        self.judge(what, worst("loss", losses), STEP_BOUND)
        what = f"LoRA: worst of {STEPS} gradient norms"
        self.judge(what, worst("grad_norm", norms), STEP_BOUND)

    def check_habit(self, adapter: Path) -> None:
        unchanged = 0
        for record in HELD_OUT:
            asked = record["messages"][:-1]
            before = self.answer(asked, "--quant", "nf4")["text"]
            after = self.answer(asked, "--adapter", adapter)["text"]
            print(f"      {before!r} -> {after!r}")
            unchanged += HABIT in before or HABIT not in after
        what = f"QLoRA: new questions without the new habit, of {len(HELD_OUT)}"
        self.judge(what, unchanged, 0)

    def compare_qlora(self, knows_language: bool) -> None:
        """Trains and merges."""
        adapter, merged = self.scratch / "qlora", self.scratch / "merged"
        steps = self.finetune(adapter, TRAINING)
        first, last = steps[0]["loss"], steps[-1]["loss"]
        what = f"QLoRA: change in {len(steps)} steps of a loss of {first:.3f}"
        self.judge(what, last - first, -STEP_BOUND)
        if knows_language:
            self.check_habit(adapter)
        else:
            print("SKIP  QLoRA: the new habit, which random weights cannot learn")

        # Unlike the pirate's, the varied records keep a high loss, in which a fault shows.
        records = HELD_OUT + VARIED[:2]
        examples, loss = self.evaluate(self.base, records, "--adapter", adapter)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = PeftModel.from_pretrained(round_to_nf4(load(self.base)), adapter)
        self.compare_loss("QLoRA in PEFT", model, examples, loss)

        files = ("--model", self.base, "--adapter", adapter, "--out", merged)
        self.execute("merge", *files, "--quant", "nf4")
        moved = abs(self.compare_folder("merge", merged, records) - loss)
        self.judge("merge: loss moved by storing the sum in bf16", moved, BF16_BOUND)

    def compare_full(self) -> None:
        folder = self.scratch / "full"
        self.finetune(folder, TRAINING[:4], "--full", "--steps", 2)
        self.compare_folder("--full", folder, HELD_OUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder or a hub name, not quantised",
    )
    parser.add_argument("--program", type=Path, default="build/bin/pullback")
    parser.add_argument("--device", default="cpu", help="pullback's: cpu or cuda")
    args = parser.parse_args()
    if not args.program.is_file():
        parser.error(f"there is no {args.program}; build it, or give --program")

    base = Path(args.model)
    if not base.is_dir():
        wanted = ["*.json", "*.safetensors", "*.jinja", "merges.txt"]
        base = Path(snapshot_download(args.model, allow_patterns=wanted))
    disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        program = args.program.resolve()
        base = with_template(base, Path(scratch))
        comparison = Comparison(program, args.device, base, Path(scratch))
        loss = comparison.compare_folder("base", base, VARIED)
        guessing = math.log(len(load_tokenizer(base)))
        comparison.compare_prompts()
        comparison.compare_lora_steps()
        comparison.compare_qlora(knows_language=loss < guessing)
        comparison.compare_full()
    sys.exit(1 if comparison.misses else 0)


if __name__ == "__main__":
    main()
