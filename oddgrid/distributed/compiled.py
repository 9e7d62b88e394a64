"""What the compiler made of a program: its memory, and its attention kernels."""

import re
from dataclasses import dataclass, field
from typing import Any

import jax

_KERNEL = re.compile(r'custom_call_target="(?:__cudnn\$fmha|[^"]*triton|tpu_custom_call)')
_ATTENTION = re.compile(r'op_name="[^"]*?\b(vision|prompt|node|decoding)_attention\b([^"]*)"')


@dataclass(frozen=True)
class Compiled:
    own: int | None  # The bytes of its temporaries, results and code. None if the compiler ran out of memory.
    kernels: dict[str, bool] = field(default_factory=dict)  # For each attention, whether a kernel computes it.
    text: str = field(default="", repr=False)


def compile_program(lowered: jax.stages.Lowered) -> Compiled:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        return Compiled(None)
    memory: Any = compiled.memory_analysis()
    results, text = memory.output_size_in_bytes - memory.alias_size_in_bytes, compiled.as_text() or ""
    own = memory.temp_size_in_bytes + results + memory.generated_code_size_in_bytes
    return Compiled(own, _kernels(text), text)


def _kernels(text: str) -> dict[str, bool]:
    """By the names of the scopes in `vlm`. An attention has its kernel if that is called, and no plain one is."""
    called, plain, names = set[str](), set[str](), dict[str, None]()
    for line in text.splitlines():
        if scope := _ATTENTION.search(line):
            names[scope[1]] = None
            called |= {scope[1]} if _KERNEL.search(line) else set()
            plain |= {scope[1]} if "plain" in scope[2] else set()
    return {name: name in called - plain for name in sorted(names)}
