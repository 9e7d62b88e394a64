"""Ask about tiny objects in very large images, and build benchmarks of such questions."""

import argparse
import re
from collections.abc import Sequence
from datetime import datetime

from map_agent.cli.flags import add_agent_flags, apply_pixel_limits, bands
from oddgrid.cli.command import as_command, names, natural, positive
from oddgrid.cli.models import add_model_flags, open_model
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.paths import local_path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="map-agent", description=__doc__)
    commands = parser.add_subparsers(required=True)

    ask = commands.add_parser("ask", help="answer one question about one image", allow_abbrev=False)
    ask.set_defaults(run=_ask)
    ask.add_argument("image", help="a PNG, JPEG, TIFF or GeoTIFF")
    ask.add_argument("question", help="coordinates in it are source pixels, as in [x1,y1,x2,y2]")
    ask.add_argument("--out", metavar="DIR", help="default: a new folder under runs/ask/")
    add_agent_flags(ask)
    add_model_flags(ask)

    build = commands.add_parser("build", help="make a benchmark from detection labels", allow_abbrev=False)
    build.set_defaults(run=_build)
    add = build.add_argument
    add("--images", required=True, metavar="DIR")
    add("--labels", required=True, metavar="PATH", help="a folder of DOTA or YOLO files, or a COCO or xView file")
    add("--out", required=True, metavar="DIR")
    add("--format", type=str.lower, choices=("dota", "yolo", "coco", "xview"), help="default: told from the labels")
    add("--classes", metavar="FILE", help="names for YOLO's or xView's class ids (default: a file beside the labels)")
    add("--max_share", type=_share, default=1e-4, help="of the image that a target may cover (default: 0.01%%)")
    add("--per_scene", type=positive, default=4, metavar="N", help="questions of a task, at most (default: 4)")
    add("--splits", type=_splits, metavar="NAME=SHARE,..", help="such as Validation=0.2,Test=0.8 (default: Test)")
    add("--tasks", type=names, default=[], metavar="T,..", help="default: all that the labels support")
    add("--seed", type=natural, default=0)
    add("--bands", type=bands, default=[], metavar="R,G,B", help="for the copies that get rings drawn on them")

    replay = commands.add_parser("replay", help="run stored traces through the agent again, with no model")
    replay.set_defaults(run=_replay)
    replay.add_argument("folder", help="written by map-agent ask or by eval.py --bench=uhr_micro")

    flags = parser.parse_args(arguments)
    with as_command():
        flags.run(flags)


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.001 or 0.1%, not {text!r}") from None


def _splits(text: str) -> dict[str, float]:
    return {name: _share(share or "1") for name, _, share in (part.partition("=") for part in names(text))}


def _ask(flags: argparse.Namespace) -> None:
    from map_agent.imagery import Raster
    from map_agent.uhr_micro.single import ask

    require(flags.question.strip(), "The question is empty.")
    raster = Raster(flags.image, flags.bands)
    stem = re.sub(r"[^\w-]+", "_", raster.path.stem)
    out = local_path(flags.out or f"runs/ask/{stem}-{datetime.now():%Y%m%d-%H%M%S}")
    require(not files.visible_names(out), f"{out} is not empty. Choose another --out.")
    apply_pixel_limits(flags)
    with files.exclusive(out):
        answer = ask(raster, flags.question, open_model(flags), flags.agent, flags.budget)
        answer.save(out)
    require(not answer.outcome.error, f"{answer.outcome.error}")
    if answer.caveat:
        terminal.warn(answer.caveat)
    terminal.say(answer.text)
    calls, model = len(answer.outcome.turns), answer.model.get("name", "the model")
    terminal.say(f"{calls} call(s) to {model}. The picture is {out / 'answer.png'}.", stderr=True)


def _build(flags: argparse.Namespace) -> None:
    from map_agent.building import build_benchmark
    from map_agent.uhr_micro import TASKS

    options = {key: value for key, value in vars(flags).items() if key != "run"}
    made = build_benchmark(**options)
    counts = made["questions"]
    rows = [
        [task, *(str(own[task]) for own in counts.values())]
        for task in TASKS
        if any(own[task] for own in counts.values())
    ]
    rows.append(["total", *(str(own.total()) for own in counts.values())])
    notes = [f"No {task} questions: they need {need}." for task, need in made["unsupported"].items()]
    terminal.show(
        terminal.Table(
            f"Questions in {flags.out}, about targets under {flags.max_share:.4%}", ["task", *counts], rows, notes
        )
    )


def _replay(flags: argparse.Namespace) -> None:
    from map_agent.uhr_micro.replaying import replay_folder

    terminal.say(f"{replay_folder(flags.folder)} trace(s) replayed to the same calls and answers.")
