"""Compiles the programs that a dry run launched, and says what they need."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax

from oddgrid.distributed.chips import Chip
from oddgrid.distributed.compiled import Compiled, compile_program
from oddgrid.distributed.described import Launch, Ledger
from oddgrid.distributed.traffic import loop_traffic
from oddgrid.io import terminal
from oddgrid.io.threads import cores, map_ahead
from oddgrid.rollout.engine import Usage
from oddgrid.vlm import Bucket
from oddgrid.vlm.flops import forward_flops
from oddgrid.vlm.memory import Memory

DECODE = "decode"


class Need(NamedTuple):
    """What one device needs while one program runs."""

    held: int  # The bytes of the state and of whatever else is alive, the program's arguments included.
    compiled: Compiled
    variants: int  # How many sizes of it were launched. This is the largest.

    def fits(self, limit: int) -> bool:
        return self.compiled.own is not None and self.held + self.compiled.own <= limit


class Traffic(NamedTuple):
    """The bytes that one device moves in a decoding step."""

    weights: int  # That it must read.
    cache: int  # That its rows attend to, in the mean. The kernel reads a page that rows share once for each.
    distinct: int  # Of that cache, with each page counted once.
    rows: int
    program: int  # What the compiled step reads and writes, apart from the kernel's reading of the cache.
    copied: int  # What it writes of copies of weights, or of the cache.

    @property
    def ratio(self) -> float:
        return (self.program + self.cache) / (self.weights + self.cache)


@dataclass(frozen=True)
class Plan:
    title: str
    limit: int
    needs: dict[str, Need]
    traffic: Traffic | None
    notes: list[str]

    @property
    def fits(self) -> bool:
        return all(need.fits(self.limit) for need in self.needs.values())

    def table(self) -> terminal.Table:
        def cells(need: Need) -> list[str]:
            own, kernels = need.compiled.own, need.compiled.kernels
            sizes = ["too much"] * 2 if own is None else [f"{size / 1e9:.2f}" for size in (own, need.held + own)]
            attention = ", ".join(f"{name} {'yes' if has else 'NO'}" for name, has in kernels.items())
            return [
                str(need.variants),
                f"{need.held / 1e9:.2f}",
                *sizes,
                "yes" if need.fits(self.limit) else "NO",
                attention,
            ]

        notes = [f"A device has {self.limit / 1e9:.2f} GB, so this {'fits' if self.fits else 'does not fit'}."]
        if traffic := self.traffic:
            notes.append(
                f"A decoding step of {traffic.rows} rows moves {_gb(traffic.program + traffic.cache)}, which is "
                f"{traffic.ratio:.2f} times its weights ({_gb(traffic.weights)}) and the cache that its rows attend to "
                f"({_gb(traffic.cache)}; {_gb(traffic.distinct)} with shared pages counted once). It copies "
                f"{_gb(traffic.copied) + ' of weights' if traffic.copied else 'no weight'}."
            )
        columns = ["program", "sizes", "held (GB)", "its own", "per device", "fits", "attention has its kernel"]
        rows = [[name, *cells(need)] for name, need in self.needs.items()]
        return terminal.Table(self.title, columns, rows, notes + self.notes)


def compile_all(ledger: Ledger) -> dict[str, Need]:
    needs, launches = {}, ledger.launches
    with terminal.progress("compiling", len(launches)) as advance:
        programs = map_ahead(lambda one: compile_program(one.lowered), launches.values(), workers=cores(), ahead=99)
        for (name, launch), compiled in zip(launches.items(), programs, strict=True):
            needs[name] = Need(launch.held, compiled, ledger.variants[name])
            advance(len(needs))
    return needs


def decoding_traffic(launch: Launch, compiled: Compiled, memory: Memory, usage: Usage, replicas: int) -> Traffic | None:
    """None where the compiler's text does not show it."""
    if not (loop := loop_traffic(compiled.text)):
        return None
    cache, distinct = (
        memory.cache_traffic(tokens, usage.tokens) // (usage.steps * replicas)
        for tokens in (usage.attended, usage.distinct)
    )
    weights, _, running, _ = launch.arguments
    rows, shards = running.left.shape[1], memory.config.compute.shards
    # Activations have an axis of rows. What is as large as a layer's matrix and has none is made of weights.
    layers = (jax.tree.leaves(weights[name])[0] for name in weights if name.endswith(".kernel"))
    least = min(math.prod(x.shape[-2:]) for x in layers) // shards
    copied = sum(one.bytes for one in loop.written if math.prod(one.sides) >= least and rows not in one.sides)
    return Traffic(memory.decoding_weights, cache, distinct, rows, loop.bytes, copied)


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def engine_seconds(usage: Usage, memory: Memory, prompt: Bucket, chip: Chip, replicas: int) -> float:
    """At the roofline: prefill at the peak rate, and decoding at that or at the bandwidth, whichever is slower."""
    config, shards = memory.config, memory.config.compute.shards
    encoder, connector, decoder = forward_flops(config, prompt, 0, 0)
    prefill = usage.prefilled / prompt.tokens * (encoder + connector + decoder / shards) / replicas
    decoding = usage.tokens * forward_flops(config, Bucket(0, 0), 1, 0).decoder / (replicas * shards)
    moved = usage.steps * memory.decoding_weights + memory.cache_traffic(usage.attended, usage.tokens) / replicas
    return prefill / chip.peak + max(decoding / chip.peak, moved / chip.bandwidth)
