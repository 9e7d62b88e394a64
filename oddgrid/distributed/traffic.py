"""The bytes that one round of a compiled GPU program's main loop reads and writes, from XLA's text of it.

XLA's own count is not given for a device that is only described. This one takes each launch to read its operands and
write its results once, and knows nothing of the card's caches.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY = re.compile(r"\b[a-z]+(\d*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)$", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|body|true_computation|false_computation)=%([\w.-]+)")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while")
_READS_A_PART, _WRITES_A_PART = ("slice", "dynamic-slice", "gather"), ("scatter", "dynamic-update-slice")


class Written(NamedTuple):
    """One launch's result."""

    sides: tuple[int, ...]  # Without those of 1.
    bytes: int


class LoopTraffic(NamedTuple):
    bytes: int  # Without what the attention kernel reads of the cache, which depends on the rows' lengths.
    written: list[Written]


class _Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    rest: str


_Computation = dict[str, _Instruction]


def loop_traffic(text: str) -> LoopTraffic | None:
    """Of the loop that calls a Triton kernel. None if there is no such loop. Loops within it are left out."""
    blocks = {block.removeprefix("ENTRY ").partition(" ")[0][1:]: block for block in text.split("\n\n")}
    computations = {name: {one.name: one for one in _instructions(block)} for name, block in blocks.items()}
    with_kernel = (name for name, own in computations.items() if any(map(_is_kernel, own.values())))
    if (body := next(with_kernel, None)) is None:
        return None
    launches = [one for one in computations[body].values() if one.operation not in _FREE]
    written = [own for one in launches if not _is_in_place(one, computations) for own in _arrays(one.shape)]
    return LoopTraffic(_moved(body, computations), written)


def _instructions(block: str) -> Iterator[_Instruction]:
    for name, shape, operation, operands, rest in _INSTRUCTION.findall(block):
        yield _Instruction(name, shape, operation, re.findall(r"%([\w.-]+)", operands), rest)


def _arrays(shape: str) -> Iterator[Written]:
    for bits, listed in _ARRAY.findall(shape):
        sides = tuple(int(side) for side in listed.split(",") if side not in ("", "1"))
        yield Written(sides, math.prod(sides) * int(bits or 8) // 8)


def _bytes(instruction: _Instruction) -> int:
    return sum(array.bytes for array in _arrays(instruction.shape))


def _is_kernel(instruction: _Instruction) -> bool:
    return instruction.operation == "custom-call" and "triton" in instruction.rest


def _is_in_place(instruction: _Instruction, computations: dict[str, _Computation]) -> bool:
    inside = (one for name in _CALLED.findall(instruction.rest) for one in computations[name].values())
    return instruction.operation == "fusion" and any(one.operation in _WRITES_A_PART for one in inside)


def _moved(name: str, computations: dict[str, _Computation]) -> int:
    own, total = computations[name], 0
    for one in own.values():
        called = _CALLED.findall(one.rest)
        if one.operation == "conditional":
            total += max((_moved(branch, computations) for branch in called), default=0)
        elif one.operation == "fusion":
            total += _moved_by_fusion(one, computations[called[0]])
        elif _is_kernel(one):  # Its two largest operands are the cache.
            total += _bytes(one) + sum(sorted(_bytes(own[operand]) for operand in one.operands)[:-2])
        elif one.operation not in _FREE:
            total += _bytes(one) + sum(_bytes(own[operand]) for operand in one.operands)
    return total


def _moved_by_fusion(fusion: _Instruction, inside: _Computation) -> int:
    def read(array: _Instruction) -> int:
        """All of it, unless all its uses take a part, or overwrite one."""
        total = 0
        for use in (one for one in inside.values() if array.name in one.operands):
            if use.operation == "bitcast":
                total += read(use)
            elif use.operands[0] == array.name and use.operation in (*_READS_A_PART, *_WRITES_A_PART):
                total += _bytes(use) * (use.operation in _READS_A_PART)
            else:
                return _bytes(array)
        return min(total, _bytes(array))

    in_place = [one for one in inside.values() if one.operation in _WRITES_A_PART]
    updates = (inside[one.operands[-1 if one.operation == "scatter" else 1]] for one in in_place)
    written = sum(map(_bytes, updates)) if in_place else _bytes(fusion)
    return written + sum(read(one) for one in inside.values() if one.operation == "parameter")
