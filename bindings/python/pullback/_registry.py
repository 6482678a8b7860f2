"""The library's ops, as it describes them."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from . import _native


@dataclass(frozen=True)
class Field:
    name: str
    pattern: str
    dtype: str | None
    list: bool
    optional: bool
    differentiable: bool
    frozen: bool
    mutated: bool
    wide: bool
    view_of: str | None
    in_place_of: str | None


@dataclass(frozen=True)
class Attr:
    name: str
    type: str
    default: Any
    choices: list[str] | None


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    differentiable: bool
    composes_higher: bool
    inputs: list[Field]
    outputs: list[Field]
    attrs: list[Attr]

    @cached_property
    def in_place(self) -> dict[str, str]:
        """The outputs that are inputs, overwritten, each with its input."""
        return {f.name: f.in_place_of for f in self.outputs if f.in_place_of}

    @cached_property
    def has_plain_outputs(self) -> bool:
        """Whether each is one tensor, and none an input."""
        return not any(f.list or f.in_place_of for f in self.outputs)

    @cached_property
    def constant_outputs(self) -> set[str]:
        return {f.name for f in self.outputs if not f.differentiable}


def _parse(description: str) -> Op:
    op = json.loads(description)

    def known(kind: Any, key: str) -> list[Any]:
        return [kind(*(item.get(f.name) for f in fields(kind))) for item in op[key]]

    return Op(
        op["name"],
        op["differentiable"],
        op["composes_higher"],
        known(Field, "inputs"),
        known(Field, "outputs"),
        known(Attr, "attrs"),
    )


OPS = {op.name: op for op in map(_parse, _native.describe_ops())}
