#!/usr/bin/env python3
"""Hold pullback's chat templates and loss masks to transformers, over the templates in TRL's package.

Each template gets chats with a system message, tools and reasoning, through `finetune --show-masks`. Prints the
templates that are refused or differ, and the totals. Exits with 1 if any differs, or if fewer than 97% agree.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]
Spans = list[tuple[int, int]]

LEAST_SHARE = 0.97
CONTEXT = (
    32768  # some templates have system prompts of thousands of the tiny model's tokens
)
TINY_MODEL = Path(__file__).parent.parent / "tests/cases/tiny-qwen2"


class Verdict(IntEnum):
    """From best to worst. The first three count as agreement."""

    SAME = 0  # the text and the mask of transformers
    ADJUSTED = 1  # its prompt and then its answer, where its rendering of the two together is not that
    DROPS = 2  # refused for a part that its rendering lacks too, and `generate` renders the same prompt
    REFUSED = 3
    DIFFERS = 4


def say(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


# Each part has a word of its own that starts with Z, which shows whether a rendering holds it.
SYSTEM = say("system", "Be brief, Zeno.")
ARGUMENTS = {"city": 'Zürich "old"', "days": 2, "units": ["c", "mm"]}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "forecast", "arguments": ARGUMENTS},
}
PROPERTIES = {
    "city": {"type": "string", "description": "A <name> & more."},
    "days": {"type": "integer", "description": "How many.", "default": 1},
    "units": {
        "type": "array",
        "description": "Which.",
        "items": {"type": "string", "enum": ["c", "mm"]},
    },
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "The weather.",
        "parameters": PARAMETERS,
    },
}
QUESTION, SEQUEL = say("user", "Is Zagreb far?"), say("user", " And Zadar?\n")
CHATS: dict[str, Json] = {
    "system": {
        "messages": [
            SYSTEM,
            QUESTION,
            say("assistant", "Zero miles."),
            SEQUEL,
            say("assistant", "Zip on."),
        ]
    },
    "long": {
        "messages": [
            say(role, f"Z{role}{i}x.")
            for i in range(8)
            for role in ("user", "assistant")
        ]
    },
    "tools": {
        "tools": [TOOL],
        "messages": [
            SYSTEM,
            QUESTION,
            {"role": "assistant", "tool_calls": [CALL]},
            say("tool", "Zephyrs, 12", name="forecast", tool_call_id=CALL["id"]),
            say("assistant", "Zesty air."),
        ],
    },
    "reasoning": {
        "messages": [
            QUESTION,
            say("assistant", "Zero miles.", reasoning_content="Zooming in."),
            SEQUEL,
            say("assistant", "Zip on.", reasoning_content="Zigzag roads."),
        ]
    },
    "inline reasoning": {
        "messages": [
            QUESTION,
            say("assistant", "<think>\nZooming in.\n</think>\n\nZero miles."),
        ]
    },
}


def words(messages: list[Json]) -> set[str]:
    return set(re.findall(r"Z\w+", json.dumps(messages, ensure_ascii=False)))


def needed(messages: list[Json]) -> set[str]:
    """The words of an example that trains the last message. Earlier ones may lose their reasoning."""
    return words(
        [*({**m, "reasoning_content": None} for m in messages[:-1]), messages[-1]]
    )


def turns(messages: list[Json]) -> list[int]:
    return [i for i, message in enumerate(messages) if message["role"] == "assistant"]


def spellings(messages: list[Json]) -> Iterator[list[Json]]:
    """The chat as it is, and then as some templates need it."""
    as_text = {
        **CALL,
        "function": {
            "name": "forecast",
            "arguments": json.dumps(ARGUMENTS, ensure_ascii=False),
        },
    }
    if any("tool_calls" in message for message in messages):
        contents: list[Json] = [{}, {"content": ""}, {"content": None}]
        for content, call in itertools.product(contents, (CALL, as_text)):
            change = {**content, "tool_calls": [call]}
            yield [{**m, **change} if "tool_calls" in m else m for m in messages]
    else:
        yield messages
    yield [
        {**m, "content": [{"type": "text", "text": m["content"]}]}
        if "content" in m
        else m
        for m in messages
    ]


@dataclass
class Reference:
    """What transformers makes of a template."""

    tokenizer: Any
    source: str
    tools: list[Json] | None

    @property
    def marks_turns(self) -> bool:
        return re.search(r"{%-?\s*generation\s*-?%}", self.source) is not None

    def render(self, messages: list[Json], **options: Any) -> Any:
        """The renderer behind `apply_chat_template`, which unlike that lets content be null."""
        tools: Any = self.tools
        options |= self.tokenizer.special_tokens_map
        return render_jinja_template(
            [messages], tools=tools, chat_template=self.source, **options
        )

    def text(self, messages: list[Json], prompt: bool = False) -> str:
        return str(self.render(messages, add_generation_prompt=prompt)[0][0])

    def generated(self, messages: list[Json]) -> Spans:
        return list(self.render(messages, return_assistant_tokens_mask=True)[1][0])

    def offsets(self, text: str) -> Spans:
        return list(
            self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)[
                "offset_mapping"
            ]
        )

    def bracket(self, text: str, spans: Spans) -> str:
        """As --show-masks prints it."""
        trained = {i for begin, end in spans for i in range(begin, end)}
        pieces, inside, done = [], False, 0
        for begin, end in self.offsets(text):
            if inside != (not trained.isdisjoint(range(begin, end))):
                pieces.append("]]" if inside else "[[")
                inside = not inside
            pieces.append(text[done:end])
            done = end
        return "".join(pieces) + ("]]" if inside else "")

    def renderings(self, messages: list[Json]) -> list[tuple[list[Json], bool]]:
        """The spellings that render, each with whether every turn, and the prompt before it, has all its parts."""
        found = []
        for spelt in spellings(messages):
            with contextlib.suppress(TemplateError, TypeError):
                whole = True
                for turn in turns(spelt):
                    prompt, text = (
                        self.text(spelt[:turn], prompt=True),
                        self.text(spelt[: turn + 1]),
                    )
                    whole &= all(
                        word in prompt + text for word in needed(spelt[: turn + 1])
                    )
                    whole &= "'type': 'text'" not in text
                found.append((spelt, whole))
        return found

    def judge_turn(self, messages: list[Json], shown: str) -> Verdict:
        """Of an example that trains only the last message."""
        if not all(word in shown for word in needed(messages)):
            return Verdict.DIFFERS
        prompt, text = self.text(messages[:-1], prompt=True), self.text(messages)
        same = len(os.path.commonprefix([prompt, text]))
        if self.marks_turns:
            before = len(os.path.commonprefix([self.text(messages[:-1]), prompt, text]))
            spans = [span for span in self.generated(messages) if span[1] > before]
        else:
            spans = [(same, len(text.rstrip()))]
        if (self.marks_turns or same == len(prompt)) and shown == self.bracket(
            text, spans
        ):
            return Verdict.SAME

        context, _, rest = shown.partition("[[")
        answer, _, tail = rest.rpartition("]]")
        ours, parts = context + answer + tail, words(messages[-1:])
        if not all(word in answer for word in parts) or any(
            word in answer for word in words(messages[:-1])
        ):
            return Verdict.DIFFERS
        # The departures of docs/chats.md.
        header = text.removeprefix(ours)
        stray_header = (
            header not in ("", text) and prompt.endswith(header) and context == prompt
        )
        own_header = same < len(prompt) and ours == text and prompt.startswith(context)
        written = (answer + tail).rpartition("</think>")[2]
        after_prompt = (
            same < len(prompt) and context == prompt and text.endswith(written)
        )
        return (
            Verdict.ADJUSTED
            if stray_header or own_header or after_prompt
            else Verdict.DIFFERS
        )


@dataclass
class Program:
    path: Path
    folder: Path

    def run(
        self, command: str, template: Path, *options: str | Path
    ) -> subprocess.CompletedProcess[str]:
        line = [
            self.path,
            command,
            "--device",
            "cpu",
            "--model",
            self.folder,
            "--chat-template",
            template,
            "--json",
        ]
        return subprocess.run(
            [*map(str, line), *map(str, options)],
            capture_output=True,
            text=True,
            check=False,
        )

    def save(self, records: list[Json]) -> Path:
        path = self.folder / "chats.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path


def judge_together(
    reference: Reference, messages: list[Json], alone: list[str], shown: list[str]
) -> bool:
    """Whether training all the turns at once trains what each did alone."""
    if reference.marks_turns and shown == [
        reference.bracket(reference.text(messages), reference.generated(messages))
    ]:
        return True
    starts = [
        (text.partition("[[")[0], text.partition("[[")[2].rpartition("]]")[0])
        for text in alone
    ]
    found = [
        (re.sub(r"\[\[|\]\]", "", text[: run.start()]), run[1])
        for text in shown
        for run in re.finditer(r"\[\[(.*?)\]\](?!\])", text, re.DOTALL)
    ]
    # Only a second EOS, which ends a whole chat, may be missing.
    eos = reference.tokenizer.eos_token
    return len(found) == len(starts) and all(
        before == context.replace("]]", "")
        and answer in (run, run + eos, f"{run}\n{eos}")
        for (before, run), (context, answer) in zip(found, starts, strict=True)
    )


def judge(
    program: Program, tokenizer: Any, template: Path, chat: Json
) -> tuple[Verdict, str] | None:
    """Nothing if transformers does not render the chat."""
    reference = Reference(tokenizer, template.read_text(), chat.get("tools"))
    renderings = reference.renderings(chat["messages"])
    if not renderings:
        return None
    messages, is_whole = max(renderings, key=lambda rendering: rendering[1])
    # A record for each turn alone, and then the chat itself.
    records = [
        {**chat, "messages": [{**m, "weight": int(i == turn)} if i in turns(messages) else m
                              for i, m in enumerate(chat["messages"])]}
        for turn in turns(messages)
    ]  # fmt: skip
    data = program.save([*records, chat])
    done = program.run(
        "finetune", template, "--show-masks", "--seq-len", str(CONTEXT), "--data", data
    )
    if done.returncode != 0:
        error = done.stderr.strip()
        if done.returncode != 2:
            return Verdict.DIFFERS, error
        if is_whole or "does not write" not in error:
            return Verdict.REFUSED, error
        asked = program.save([{**chat, "messages": chat["messages"][:-1]}])
        answered = program.run(
            "generate", template, "--max-tokens", "1", "--messages", asked
        )
        prompts = [reference.text(spelt[:-1], prompt=True) for spelt, _ in renderings]
        if answered.returncode != 0:
            return Verdict.REFUSED, answered.stderr
        prompt = json.loads(answered.stdout)["prompt"]
        return (
            (Verdict.DROPS, error)
            if prompt in prompts
            else (Verdict.DIFFERS, repr(prompt))
        )

    examples = [json.loads(line) for line in done.stdout.splitlines()]
    alone = [example["text"] for example in examples if example["line"] <= len(records)]
    together = [example["text"] for example in examples[len(alone) :]]
    if len(alone) != len(records):
        return Verdict.DIFFERS, f"{len(alone)} examples for {len(records)} turns"
    verdict, shown = max(
        (reference.judge_turn(messages[: turn + 1], text), text)
        for turn, text in zip(turns(messages), alone, strict=True)
    )
    if verdict != Verdict.DIFFERS and not judge_together(
        reference, messages, alone, together
    ):
        return Verdict.DIFFERS, f"all turns at once: {together!r}"
    return verdict, repr(shown)


def make_model(folder: Path) -> Any:
    """The tests' tiny model, with a BOS and room for long system prompts."""
    shutil.copytree(TINY_MODEL, folder, dirs_exist_ok=True)
    changes: dict[str, Json] = {
        "config.json": {"max_position_embeddings": CONTEXT},
        "tokenizer_config.json": {"bos_token": "<|endoftext|>"},
    }
    for name, change in changes.items():
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | change)
        )
    return PreTrainedTokenizerFast.from_pretrained(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "templates", nargs="*", type=Path, help="templates to try in place of TRL's"
    )
    parser.add_argument("--program", type=Path, default=Path("build/bin/pullback"))
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="also print what is adjusted or rightly refused",
    )
    arguments = parser.parse_args()
    templates = arguments.templates or sorted(
        Path(file.locate())
        for file in importlib.metadata.files("trl") or []
        if file.suffix == ".jinja"
    )

    by_chat: dict[str, Counter[Verdict]] = {name: Counter() for name in CHATS}
    worst: dict[Path, Verdict] = {}
    with tempfile.TemporaryDirectory() as folder:
        program, tokenizer = (
            Program(arguments.program, Path(folder)),
            make_model(Path(folder)),
        )
        for template in templates:
            for name, chat in CHATS.items():
                if (result := judge(program, tokenizer, template, chat)) is None:
                    continue
                verdict, detail = result
                by_chat[name][verdict] += 1
                worst[template] = max(verdict, worst.get(template, Verdict.SAME))
                if verdict > (Verdict.SAME if arguments.verbose else Verdict.DROPS):
                    print(
                        f"{template.name}, {name}: {verdict.name.lower()}: {detail[-500:]}",
                        flush=True,
                    )

    print(f"{'':18}" + "".join(f"{verdict.name.lower():>10}" for verdict in Verdict))
    for name, counts in by_chat.items():
        print(f"{name:18}" + "".join(f"{counts[verdict]:10}" for verdict in Verdict))
    agreeing = sum(verdict <= Verdict.DROPS for verdict in worst.values())
    print(
        f"{agreeing} of the {len(worst)} templates that transformers renders agree on every chat"
    )
    return int(
        not worst
        or Verdict.DIFFERS in worst.values()
        or agreeing < LEAST_SHARE * len(worst)
    )


if __name__ == "__main__":
    sys.exit(main())
