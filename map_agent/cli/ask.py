"""`map-agent ask`."""

import argparse
import collections
import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from map_agent.cli.flags import add_agent_flags, apply_pixel_limits, choose_agent
from oddgrid.cli.command import boolean, positive
from oddgrid.cli.models import CPU_MODEL, add_model_flags, open_model
from oddgrid.io import files, terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.image_file import SUFFIXES
from oddgrid.io.paths import digest, local_path

if TYPE_CHECKING:
    from map_agent.asking import Answer
    from map_agent.asking.assigning import Assignment
    from map_agent.uhr_micro.agents import Agent
    from oddgrid.rollout import Model

_RANKINGS = ("nearest", "farthest", "largest", "smallest", "outermost")
_MEASURES = ("exists", "distance", "direction", "density", "per_polygon")
_ANSWERS = ("count", "box", "boxes", "choice", "text", *_MEASURES, *_RANKINGS)
_CONDITIONS = ("near", "within", "beyond", "side", "longer_than", "shorter_than", "attribute", "k")
_UNFINISHED, _REPLIES = "unfinished.txt", "replies.jsonl"  # Both are removed once every call has been answered.
_MAY_CHANGE = (
    *("run", "parser", "out", "budget", "batch_size", "keep_features"),
    *("concurrency", "timeout", "attempts", "api_key_env"),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", help="a GeoTIFF, JPEG 2000, PNG, JPEG or VRT file, or a folder of them; more may follow")
    add("question", nargs="*", help="one or more; each is asked of every image")
    add("--questions", metavar="FILE", help="further questions, one to a line")
    add("--answer", type=str.lower, choices=_ANSWERS, help="default: from the wording, or for --object a count")
    add("--area", metavar="X1,Y1,X2,Y2|FILE", help="look only there: two corners, or polygons in GeoJSON")
    add("--crs", type=str.lower, help="of the coordinates given: pixels, image, or a code such as EPSG:4326")
    add(
        "--mosaic",
        type=boolean,
        nargs="?",
        const=True,
        help="take a folder as one image (default: if its tiles meet)",
    )
    add("--geojson", metavar="FILE", help="also write the findings there, in longitude and latitude")
    add("--out", metavar="DIR", help="default: a new folder under runs/ask/")
    add = parser.add_argument_group("a query, in place of a question").add_argument
    add("--object", action="append", default=[], metavar="NOUN", help="what to find, in any language; may be repeated")
    add("--near", metavar="NOUN|X,Y", help="what distances are measured from; with --answer=box, asks for the nearest")
    add("--within", metavar="LENGTH", help="only objects this close to --near, as in 100m, 1.5km or 40px")
    add("--beyond", metavar="LENGTH", help="only those farther from it than this")
    add(
        "--side", metavar="HEADING", help="only those on that side of --near, or else of the area: north, top-left, ..."
    )
    add("--longer_than", metavar="LENGTH", help="only those whose box's longer side is")
    add("--shorter_than", metavar="LENGTH", help="likewise")
    add("--attribute", metavar="WORDS", help="only those in which the model sees this, on a magnified crop of each")
    add("--k", type=positive, metavar="N", help="how many of the nearest, the largest and so on (default: 1)")
    add_agent_flags(parser, default="auto")
    add_model_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from map_agent.asking.remembering import Remembering

    images, questions = _inputs(flags)
    agent = choose_agent(flags)
    for image in images:  # Every mistake shows before the model is loaded.
        for assignment in _assignments(image, questions, agent, flags):
            require(not assignment.refusal, f"{image}: {assignment.refusal}")
    command = digest([images, questions, {key: str(own) for key, own in vars(flags).items() if key not in _MAY_CHANGE}])
    out, is_resumed = _folder(flags.out, _slug(images[0]), command)
    is_taken = flags.geojson and files.resolve(flags.geojson).exists() and not is_resumed
    require(not is_taken, f"{flags.geojson} exists already. Choose another --geojson.")
    apply_pixel_limits(flags)
    with files.exclusive(out):
        model = open_model(flags)
        files.write_atomically(out / _UNFINISHED, command)
        remembering = Remembering(model, Path(out / _REPLIES))
        if remembering.known:
            terminal.say(f"Resuming in {out}, with {len(remembering.known):,} stored replies.", stderr=True)
        lines = _answer_all(images, questions, agent, remembering, out, flags)
        if not any(line.get("error") for line in lines):
            (out / _UNFINISHED).unlink()
            (out / _REPLIES).unlink()
    missing = [line for line in lines if line["answer"] is None]
    if missing and not flags.model and model.settings.get("name") == CPU_MODEL:
        terminal.warn(f"{CPU_MODEL}, the default on a CPU, is too small for most such questions. See --model.")
    if missing:
        several = f"{len(missing)} of the {len(lines)} questions have no answer."
        raise UserError(missing[0]["reason"] if len(lines) == 1 else several)


def _answer_all(
    images: list[str], questions: list[str], agent: "Agent", model: "Model", out: Path, flags: argparse.Namespace
) -> list[files.Json]:
    """Shows and stores each answer as it comes. Returns the lines of answers.jsonl."""
    from map_agent.asking import feature_collection, folder, geojson
    from map_agent.asking.answers import answer_each
    from map_agent.asking.assigning import planned

    features, lines, is_alone = [], list[files.Json](), len(images) * len(questions) == 1
    try:
        for image in images:
            assignments = _assignments(image, questions, agent, flags)
            if not assignments[0].query.raster.ground.is_north_up:
                terminal.say(f"North is not up in {image}. Compass points are taken from its map.", stderr=True)
            assignments = planned(assignments, model)
            for assignment in assignments:
                _announce(assignment, is_alone=is_alone)
            for answer in answer_each(assignments, model):
                features += geojson.features(answer) if flags.geojson else []
                lines.append(_line(image, answer))
                _show(answer, is_alone=is_alone)
                folder.save(answer, out if is_alone else out / f"{len(lines):03}-{_slug(image)}")
                if not is_alone:
                    files.write_atomically(out / "answers.jsonl", files.json_lines(lines))
    finally:  # What was found before an interruption is kept.
        if flags.geojson and lines:
            files.write_json(files.resolve(flags.geojson), feature_collection(features))
    terminal.say(f"The pictures and traces are in {out}.", stderr=True)
    if flags.geojson:
        kinds = collections.Counter(feature["properties"]["kind"] for feature in features)
        counts = f"{kinds['finding']} finding(s), {kinds['answer'] + kinds['polygon']} other answer(s) and"
        terminal.say(f"{flags.geojson} has {counts} {kinds['unanswered']} unanswered question(s).", stderr=True)
    return lines


def _folder(named: str | None, slug: str, command: str) -> tuple[Path, bool]:
    """The folder, and whether it holds this same command's unfinished work."""
    root = Path("runs", "ask")
    for folder in [local_path(named)] if named else sorted(root.glob(f"{slug}-*"), reverse=True):
        if (folder / _UNFINISHED).exists() and (folder / _UNFINISHED).read_text() == command:
            return folder, True
    stem = f"{slug}-{datetime.now():%Y%m%d-%H%M%S}"
    unused = (root / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    folder = local_path(named) if named else next(one for one in unused if not one.exists())
    require(not files.visible_names(folder), f"{folder} is not empty. Choose another --out.")
    return folder, False


def _inputs(flags: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The first argument names images, and so do those after it that exist or end like an image's name."""
    names, questions = [flags.image], list(flags.question)
    while questions and (os.path.exists(questions[0]) or questions[0].lower().endswith((*SUFFIXES, ".vrt"))):  # noqa: PTH110
        names.append(questions.pop(0))
    if flags.questions:
        questions += [
            line.strip() for line in files.read_text(files.resolve(flags.questions)).split("\n") if line.strip()
        ]
    require(questions or flags.object, "Give a question after the image, or --object, or --questions.")
    for question in questions:
        require(
            len(questions) == 1 or re.search(r"\s|[^\x00-\x7f]", question),
            f"{question!r} is one word. Put quotes around each question.",
        )
    return [image for name in names for image in _images(name, flags.mosaic)], questions or [""]


def _images(name: str, is_mosaic: bool | None) -> list[str]:
    from map_agent.imagery import mosaic

    inside = [str(path) for path in mosaic.images_in(Path(name))] if Path(name).is_dir() else []
    require(inside or not Path(name).is_dir(), f"{name} holds no image. Found {files.describe_contents(name)}.")
    if inside and (mosaic.are_tiles(Path(name)) if is_mosaic is None else is_mosaic):
        terminal.say(
            f"The {len(inside):,} images of {name} are one mosaic. --mosaic=false keeps them apart.", stderr=True
        )
        return [name]
    return inside or [name]


def _assignments(image: str, questions: list[str], agent: "Agent", flags: argparse.Namespace) -> list["Assignment"]:
    from map_agent.asking import places, pose
    from map_agent.asking.assigning import assign
    from map_agent.imagery import Raster

    raster = Raster(image, flags.bands)
    if flags.geojson:
        places.check_on_earth(raster)
    options = {key: getattr(flags, key) for key in ("area", "crs", "object", *_CONDITIONS)}
    return [assign(pose(raster, question, flags.answer, **options), agent) for question in questions]


def _slug(image: str) -> str:
    return re.sub(r"[^\w-]+", "_", Path(image).stem)[:60]


def _line(image: str, answer: "Answer") -> files.Json:
    line = {"image": image, "question": answer.query.question, "answer": answer.value}
    line |= {"seen": answer.coverage and answer.coverage.share, "lower_bound": answer.is_lower_bound}
    return line | ({"reason": answer.text, "error": answer.outcome.error} if answer.value is None else {})


def _announce(assignment: "Assignment", *, is_alone: bool) -> None:
    if assignment.refusal:
        return
    query = assignment.query
    opening = "" if is_alone else f"{query.raster.path}: {json.dumps(query.question, ensure_ascii=False)} "
    if not query.search:
        terminal.say(f"{opening}{query.reading} If that is wrong, use --answer.", stderr=True)
        return
    more = "one more for each object, and " if query.search.attribute else ""
    calls = f"The sweep takes up to {assignment.calls():,} call(s), {more}more where tiles are crowded."
    terminal.say(f"{opening}{query.reading} {calls}", stderr=True)


def _show(answer: "Answer", *, is_alone: bool) -> None:
    query, turns = answer.query, [*(answer.planning.turns if answer.planning else ()), *answer.outcome.turns]
    if not is_alone:
        terminal.say(f"\n{query.raster.path}: {json.dumps(query.question, ensure_ascii=False)}")
    tokens = sum(turn.reply.prompt_tokens + turn.reply.reply_tokens for turn in turns)
    cost = f"It took {len(turns):,} call(s) and {tokens:,} tokens of {answer.model.get('name', 'the model')}."
    terminal.say(f"{answer.coverage.describe()} {cost}" if answer.coverage else cost, stderr=True)
    for name, count in answer.findings.by_polygon.items() if answer.findings else ():
        terminal.say(f"In polygon {name}: {'no data' if count is None else count}", stderr=True)
    for caveat in answer.caveats:
        terminal.warn(caveat)
    if answer.value is not None or not is_alone:
        terminal.say(answer.text)
