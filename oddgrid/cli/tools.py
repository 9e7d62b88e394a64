"""Tools for OddGridBench."""

import argparse
from collections.abc import Sequence

from oddgrid.cli.command import as_command, literal, natural, positive
from oddgrid.runtime import terminal


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="oddgrid", description=__doc__)
    commands = parser.add_subparsers(required=True)

    generate = commands.add_parser("generate", help="write grids in the released layout", allow_abbrev=False)
    generate.set_defaults(run=_generate)
    add = generate.add_argument
    add("--out", required=True, metavar="DIR")
    add("--count", required=True, type=positive, metavar="N", help="a multiple of 7 makes the groups equal")
    add("--split", default="test", help="train, val or test (the default); each has its own icons")
    add("--seed", type=natural, default=0)
    add("--icons", metavar="DIR", help="a folder of SVGs (default: Font Awesome Free)")
    add("--dataset", default="paper", help="the ranges to start from: paper (the default) or small")
    add(
        "--range",
        action="append",
        default=[],
        metavar="NAME=LEAST,MOST",
        help="such as grid=3,6; may be repeated",
    )
    add("--workers", type=positive, help="default: one per core")

    flags = parser.parse_args(arguments)
    with as_command():
        flags.run(flags)


def _generate(flags: argparse.Namespace) -> None:
    from oddgrid.bench import Generated, write_released
    from oddgrid.bench.sources import split_name

    split = split_name(flags.split)
    ranges = {name: literal(text) for name, _, text in (given.partition("=") for given in flags.range)}
    source = Generated(flags.dataset, icons=flags.icons, seed=flags.seed, ranges=ranges, counts={split: flags.count})
    write_released(source, split, flags.out, flags.workers)
    terminal.say(f"Wrote {flags.count} {split} images to {flags.out}: {source.describe(split)}.")
