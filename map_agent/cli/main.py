"""Ask about tiny objects in very large images, and build benchmarks of such questions."""

import argparse
from collections.abc import Sequence

from map_agent.cli import ask, serve
from map_agent.cli.flags import bands
from oddgrid.cli.command import Parser, as_command, names, natural, positive, refuse_unknown
from oddgrid.io import terminal

_MAX_SHARE_OF_WINDOW = 0.01


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(prog="map-agent", description=__doc__)
    commands = parser.add_subparsers(required=True)

    asking = commands.add_parser("ask", help="answer questions about your images", allow_abbrev=False)
    asking.set_defaults(run=ask.run, parser=asking)
    ask.add_flags(asking)

    serving = commands.add_parser("serve", help="offer a model and an agent as an OpenAI endpoint", allow_abbrev=False)
    serving.set_defaults(run=serve.run, parser=serving)
    serve.add_flags(serving)

    build = commands.add_parser("build", help="make a benchmark from detection labels", allow_abbrev=False)
    build.set_defaults(run=_build, parser=build)
    add = build.add_argument
    add("--images", required=True, metavar="DIR", help="the folder of the labelled images")
    add("--labels", required=True, metavar="PATH", help="DOTA, YOLO, Pascal VOC, COCO, xView or GeoJSON labels")
    add("--out", required=True, metavar="DIR", help="a new folder for the benchmark")
    add("--format", type=str.lower, help="dota, yolo, voc, coco, xview or geojson (default: told from the labels)")
    add("--classes", metavar="FILE", help="names for YOLO's or xView's class ids (default: a file beside the labels)")
    add("--class_field", metavar="PROPERTY", help="the GeoJSON property that holds the class (default: the usual ones)")
    add("--class_name", metavar="NAME", help="one class for all GeoJSON footprints")
    add("--max_share", type=_share, help="of the image that a target may cover (default: 0.01%%, or 1%% of a window)")
    add("--window", type=positive, metavar="PX", help="ask about overlapping windows of this side, not whole scenes")
    add("--max_windows", type=positive, default=32, metavar="N", help="of one image, at most (default: 32)")
    add("--per_scene", type=positive, default=4, metavar="N", help="questions of a task, at most (default: 4)")
    add("--splits", type=_splits, metavar="NAME=SHARE,..", help="such as Train=0.8,Validation=0.2 (default: Test)")
    add("--places", metavar="FILE", help="a table of image and place; a place's images stay in one split")
    add("--tasks", type=names, default=[], metavar="T,..", help="default: all that the labels support")
    add("--seed", type=natural, default=0, help="of the questions and the splits (default: 0)")
    add("--bands", type=bands, default=[], metavar="R,G,B", help="for the copies that get rings drawn on them")

    replay = commands.add_parser("replay", help="run stored traces through the agent again, with no model")
    replay.set_defaults(run=_replay, parser=replay)
    replay.add_argument("folder", help="written by map-agent ask or by eval.py --bench=uhr_micro")

    flags, others = parser.parse_known_args(arguments)
    refuse_unknown(flags.parser, [other for other in others if other.startswith("-") or flags.run is not ask.run])
    if others:  # argparse leaves over the questions that follow a flag.
        flags.question += others
    with as_command():
        flags.run(flags)


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.001 or 0.1%, not {text!r}") from None


def _splits(text: str) -> dict[str, float]:
    return {name: _share(share or "1") for name, _, share in (part.partition("=") for part in names(text))}


def _build(flags: argparse.Namespace) -> None:
    from map_agent.building.assembly import MAX_SHARE, build_benchmark
    from map_agent.uhr_micro import TASKS

    options = {key: value for key, value in vars(flags).items() if key not in ("run", "parser")}
    if flags.max_share is None:
        options["max_share"] = _MAX_SHARE_OF_WINDOW if flags.window else MAX_SHARE
    made = build_benchmark(**options)
    counts = made["questions"]
    rows = [
        [task, *(str(own[task]) for own in counts.values())]
        for task in TASKS
        if any(own[task] for own in counts.values())
    ]
    rows.append(["total", *(str(own.total()) for own in counts.values())])
    notes = [f"No {task} questions: they need {need}." for task, need in made["unsupported"].items()]
    if unasked := made["scenes_without_questions"]:
        more = f" and {len(unasked) - 20:,} more, which benchmark.json lists" if len(unasked) > 20 else ""
        notes.append(f"{len(unasked):,} scene(s) gave no question: {', '.join(unasked[:20])}{more}. See --max_share.")
    terminal.show(
        terminal.Table(
            f"Questions in {flags.out}, about targets under {made['settings']['max_share']:.4%}",
            ["task", *counts],
            rows,
            notes,
        )
    )


def _replay(flags: argparse.Namespace) -> None:
    from map_agent.agent import VERSION
    from map_agent.asking.replaying import replay_folder

    count, outdated = replay_folder(flags.folder)
    terminal.say(f"{count} trace(s) replayed to the same calls and answers.")
    for id, version in outdated.items():
        terminal.say(
            f"{id} was made by version {version} of the agent. Version {VERSION} makes other calls or gives "
            "another answer."
        )
