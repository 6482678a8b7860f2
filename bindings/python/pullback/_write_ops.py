"""Writes torch/_ops.py: a typed function for each op of the registry. The build runs it.

Usage: python -m PACKAGE._write_ops OUTPUT HEADER...
"""

import re
import sys
import textwrap
from keyword import iskeyword
from pathlib import Path

from ._registry import OPS, Attr, Field, Op

PREAMBLE = '''"""A function for each op. The build writes this file from the registry."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch as _torch
from torch import Tensor

from ._autograd import run as _run
'''
TYPES = {
    "bool": "bool",
    "int": "int",
    "float": "float",
    "optional_float": "float | None",
    "string": "str",
    "ints": "Sequence[int]",
}
# A struct with the comment above it, as far as the names in its PB_OP.
DECLARATION = re.compile(
    r"((?:^///.*\n)+)(?:^template.*\n)?^struct .*\n(?:(?: .*)?\n)*? +PB_OP\(([^,]*),",
    re.MULTILINE,
)


def spelt(name: str) -> str:
    """A C++ name, such as `lambda`, or an op's, as Python can spell it."""
    return re.sub(r"\W|^(?=\d)", "_", name) + "_" * iskeyword(name)


def read_comments(headers: list[Path]) -> dict[str, str]:
    comments = {}
    for header in headers:
        for comment, names in DECLARATION.findall(header.read_text(encoding="utf-8")):
            for name in re.findall(r'"(\w+)"', names):
                comments[name] = re.sub(r"(?m)^/// ?", "", comment).strip()
    return comments


def explain(field: Field) -> str:
    axes = ", ".join(field.pattern.split())
    notes = ["any shape" if axes == "..." else f"[{axes}]"]
    for applies, note in (
        (field.list, "a list"),
        (field.dtype, field.dtype),
        (field.wide, "at least fp32"),
        (field.optional, "optional"),
        (not field.differentiable, "no gradient"),
        (field.frozen, "must not require one"),
        (field.mutated, "overwritten"),
        (field.view_of, f"a view of {field.view_of}"),
        (field.in_place_of, f"{field.in_place_of} itself, overwritten"),
    ):
        if applies:
            notes.append(str(note))
    return f"    {spelt(field.name)}: {', '.join(notes)}"


def docstring(op: Op, comment: str | None) -> str:
    parts = [comment or f"The op `{op.name}`."]
    for title, fields in (("Args:", op.inputs), ("Returns:", op.outputs)):
        if fields:
            parts.append("\n".join([title, *map(explain, fields)]))
    text = "\n\n".join(parts).replace("\\", "\\\\").replace('"""', "'''")
    return textwrap.indent(f'"""{text}\n"""', "    ")


def keyword(attr: Attr) -> str:
    default = repr(tuple(attr.default) if attr.type == "ints" else attr.default)
    if attr.type.endswith("float") and isinstance(attr.default, str):
        default = f"float({default})"
    kind = f"Literal{attr.choices}" if attr.type == "choice" else TYPES[attr.type]
    if attr.type == "choice" and "bf16" in (attr.choices or ()):
        kind += " | _torch.dtype"
    return f"{spelt(attr.name)}: {kind} = {default}"


def parameters(op: Op) -> list[str]:
    made = []
    for i, field in enumerate(op.inputs):
        kind = "Sequence[Tensor]" if field.list else "Tensor"
        default = " = None" if all(f.optional for f in op.inputs[i:]) else ""
        made.append(f"{spelt(field.name)}: {kind}{' | None' * field.optional}{default}")
    return [*made, "*", *map(keyword, op.attrs)] if op.attrs else made


def define(op: Op, comment: str | None) -> dict[str, str]:
    """The source of the op's function, and of its result's type if it has several outputs."""
    inputs = "".join(f"{spelt(field.name)}, " for field in op.inputs)
    attrs = "".join(f"{spelt(attr.name)}, " for attr in op.attrs)
    call = f'_run("{op.name}", ({inputs}), ({attrs}))'
    kinds = {spelt(f.name): "list[Tensor]" if f.list else "Tensor" for f in op.outputs}
    sources = {}
    if len(kinds) > 1:
        result = spelt(op.name).title().replace("_", "") + "Result"
        members = "".join(
            # A member may be called index, as a method of every tuple is.
            f"    {name}: {kind}{'  # type: ignore[assignment, unused-ignore]' * hasattr(tuple, name)}\n"
            for name, kind in kinds.items()
        )
        sources[result] = f"class {result}(NamedTuple):\n{members}"
        body = f"return {result}(*{call})"
    elif kinds:
        (result,) = kinds.values()
        body = f"_result: {result} = {call}[0]\n    return _result"
    else:
        result, body = "None", call
    signature = "".join(f"    {parameter},\n" for parameter in parameters(op))
    sources[spelt(op.name)] = (
        f"def {spelt(op.name)}(\n{signature}) -> {result}:\n{docstring(op, comment)}\n    {body}\n"
    )
    return sources


def main() -> None:
    output, *headers = map(Path, sys.argv[1:])
    comments = read_comments(headers)
    sources: dict[str, str] = {}
    for op in OPS.values():
        sources |= define(op, comments.get(op.name))
    ending = f"__all__ = {list(sources)}\n"
    output.write_text("\n\n".join([PREAMBLE, *sources.values(), ending]), "utf-8")


if __name__ == "__main__":
    main()
