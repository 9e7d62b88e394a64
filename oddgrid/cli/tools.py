"""Generate grids, compare runs, export and tabulate models, and run the paper's ablation."""

import argparse
from collections.abc import Sequence

from oddgrid.cli.command import Parser, as_command, literal, names, natural, positive, refuse_unknown
from oddgrid.cli.config_file import read_overrides
from oddgrid.cli.hosts import add_host_flags, join_hosts
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.paths import digest
from oddgrid.report import tables


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(prog="oddgrid", description=__doc__)
    commands = parser.add_subparsers(required=True)

    generate = commands.add_parser("generate", help="write grids in the released layout", allow_abbrev=False)
    generate.set_defaults(run=_generate, parser=generate)
    add = generate.add_argument
    add("--out", required=True, metavar="DIR", help="a folder, which may hold other splits")
    add("--count", required=True, type=positive, metavar="N", help="a multiple of 7 makes the groups equal")
    add("--split", default="test", help="train, val or test (the default); no two share an icon or a picture")
    add("--seed", type=natural, default=0, help="of the samples; it does not change the splits (default: 0)")
    add("--icons", metavar="DIR", help="a folder of SVGs (default: Font Awesome Free)")
    add("--from_images", type=_given, metavar="DIR", help="pictures for icons: class folders, MVTec-AD or VisA")
    add("--pairs", type=_pairs, default=[], metavar="A:B,..", help="only these classes meet, such as look-alikes")
    add("--layout", default="grid", help="grid (the default), or sequence for separate images in one prompt")
    add("--dataset", default="paper", help="the ranges to start from: paper (the default) or small")
    add(
        "--range",
        action="append",
        default=[],
        metavar="NAME=LEAST,MOST",
        help="such as grid=3,6; may be repeated",
    )
    add("--workers", type=positive, help="default: one per core")

    compare = commands.add_parser("compare", help="compare evaluations, or training runs", allow_abbrev=False)
    compare.set_defaults(run=_compare, parser=compare)
    add = compare.add_argument
    add("runs", nargs="+", metavar="RUN", help="evaluation folders, of which the first is the baseline; or workdirs")
    add("--score", default="score", help="the field of samples.jsonl to compare, such as lenient_score")
    add("--by_method", action="store_true", help="a row for each run and a column for each task, as in a paper")
    add("--format", type=_format, help="print csv, markdown or latex")
    add("--out", metavar="DIR", help="also write comparison.csv, .md and .tex there; for workdirs, also the curves")

    export = commands.add_parser("export", help="write a run's model for transformers", allow_abbrev=False)
    export.set_defaults(run=_export, parser=export)
    export.add_argument("model", metavar="WORKDIR[@best|@STEP]", help="by default its newest weights")
    export.add_argument("--out", required=True, metavar="DIR", help="a new folder")

    passed = "Any other flag of eval.py, such as --limit, is passed on to it."
    table = commands.add_parser("table", help="test several models on several sets", epilog=passed, allow_abbrev=False)
    table.set_defaults(run=_table, parser=table)
    add = table.add_argument
    add("--models", required=True, type=names, metavar="M,..", help="each as for eval.py's --model")
    add("--sets", required=True, type=names, metavar="S,..", help="folders, hub, or the generated paper or small")
    add("--out", default="runs/table", metavar="DIR", help="default: runs/table")

    keys = "--config.KEY=VALUE sets a key in every run."
    ablate = commands.add_parser("ablate", help="train and test the five methods", epilog=keys, allow_abbrev=False)
    ablate.set_defaults(run=_ablate, parser=ablate)
    add = ablate.add_argument
    add("--preset", default="", help="of configs/grpo_curriculum.py (default: as for train.py)")
    add(
        "--seeds",
        type=lambda text: list(dict.fromkeys(map(natural, text.split(",")))),
        default=[0, 1, 2],
        metavar="N,..",
        help="default: 0,1,2",
    )
    add("--controls", action="store_true", help="add rows for the exact method and for SFT")
    add(
        "--sweep",
        type=_given,
        metavar="KEY=V,..",
        help="compare these values of one config key, and not the five methods",
    )
    add("--limit", type=positive, metavar="N", help="test images (default: all)")
    add("--out", metavar="DIR", help="default: runs/ablation-PRESET")
    add_host_flags(ablate)

    flags, others = parser.parse_known_args(arguments)
    if flags.run not in (_ablate, _table):
        refuse_unknown(flags.parser, others)
    flags.others = others
    with as_command():
        flags.run(flags)


def _format(text: str) -> str:
    suffix = {"markdown": "md", "latex": "tex"}.get(text.lower(), text.lower())
    if suffix not in tables.FORMATS:
        raise argparse.ArgumentTypeError(f"expected csv, markdown or latex, not {text!r}")
    return suffix


def _given(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a value")
    return text


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [(first.strip(), second.strip()) for first, _, second in (pair.partition(":") for pair in names(text))]
    if not pairs or not all(map(all, pairs)):
        raise argparse.ArgumentTypeError(f"expected pairs of classes, as in 3:8,1:7, not {text!r}")
    return pairs


def _export(flags: argparse.Namespace) -> None:
    from oddgrid.train import export

    export(flags.model, flags.out)
    terminal.say(f"The model is in {flags.out}.")


def _table(flags: argparse.Namespace) -> None:
    from oddgrid.cli.table import tabulate

    tabulate(flags, flags.others)


def _compare(flags: argparse.Namespace) -> None:
    from oddgrid.evaluation.comparison import by_method, compare
    from oddgrid.train.workdir.folder import Workdir

    if any(Workdir.at(run).holds_run() for run in flags.runs):
        _compare_workdirs(flags)
        return
    table = compare(flags.runs, flags.score)
    table, name = (by_method(table), "methods") if flags.by_method else (table, "comparison")
    if flags.out:
        texts = {files.resolve(flags.out) / f"{name}.{end}": write(table) for end, write in tables.FORMATS.items()}
        for path, text in texts.items():
            require(not path.exists() or files.read_text(path) == text, f"{path} holds another comparison.")
        for path, text in texts.items():
            files.write_atomically(path, text)
    if flags.format:
        print(tables.FORMATS[flags.format](table), end="")
    else:
        terminal.show(table)


def _compare_workdirs(flags: argparse.Namespace) -> None:
    from oddgrid.report.page import Picture, write_page
    from oddgrid.train.metrics.comparison import compare_runs

    found, identity = compare_runs(flags.runs), digest([str(files.resolve(run)) for run in flags.runs])
    out = files.resolve(flags.out or f"runs/compare/{identity[:6]}")
    # The same runs may be compared again as they go on.
    is_own = (out / f".{identity}").exists()
    require(is_own or not files.visible_names(out), f"{out} holds other files. Choose another --out.")
    files.write_atomically(out / f".{identity}", "")
    files.write_atomically(out / "curves.png", found.curves)
    for end, write in tables.FORMATS.items():
        files.write_atomically(out / f"comparison.{end}", write(found.ends))
        files.write_atomically(out / f"settings.{end}", write(found.settings))
    curves = Picture("Curves", found.curves, "Any warm-up lies left of step 0.")
    write_page(out / "report.html", "Training runs", [found.ends, curves, found.settings], settings={})
    for table in (found.ends, found.settings):
        print(tables.FORMATS[flags.format](table)) if flags.format else terminal.show(table)
    terminal.say(f"\nThe curves are in {out / 'curves.png'}.", stderr=True)


def _ablate(flags: argparse.Namespace) -> None:
    overrides = read_overrides(flags.others, flags.parser)
    join_hosts(flags)

    from oddgrid.cli.ablate import ablate

    ablate(flags, overrides)


def _generate(flags: argparse.Namespace) -> None:
    require(flags.from_images or not flags.pairs, "--pairs names classes of --from_images.")
    require(
        not (flags.from_images and (flags.icons or flags.dataset != "paper")),
        "--icons and --dataset are for icons, so they cannot go with --from_images.",
    )

    from oddgrid.bench import FromImages, Generated, write_released
    from oddgrid.bench.sources import Source, split_name

    split = split_name(flags.split)
    ranges = {name: literal(text) for name, _, text in (given.partition("=") for given in flags.range)}
    options = {"seed": flags.seed, "ranges": ranges, "layout": flags.layout.lower()}
    source: Source
    if flags.from_images:
        source = FromImages(flags.from_images, flags.count, pairs=flags.pairs, **options)
    else:
        source = Generated(flags.dataset, icons=flags.icons, counts={split: flags.count}, **options)
    write_released(source, split, flags.out, flags.workers)
    terminal.say(f"Wrote {flags.count} {split} images to {flags.out}: {source.describe(split)}.")
