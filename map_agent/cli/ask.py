"""`map-agent ask`."""

import argparse
import collections
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from map_agent.cli.flags import add_agent_flags, apply_pixel_limits, choose_agent
from oddgrid.cli.models import CPU_MODEL, add_model_flags, open_model
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.image_file import SUFFIXES
from oddgrid.io.paths import local_path

if TYPE_CHECKING:
    from map_agent.asking import Answer, Query

_ANSWER_TYPES = ("count", "box", "boxes", "choice", "text")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", help="a GeoTIFF, JPEG 2000, PNG or JPEG file, or a folder of them; more may follow")
    add("question", nargs="*", help="one or more; each is asked of every image")
    add("--questions", metavar="FILE", help="further questions, one to a line")
    add("--answer", type=str.lower, choices=_ANSWER_TYPES, help="the kind of answer (default: from the wording)")
    add("--area", metavar="X1,Y1,X2,Y2|FILE", help="look only there: two corners, or polygons in GeoJSON")
    add("--crs", type=str.lower, help="of the coordinates given: pixels, image, or a code such as EPSG:4326")
    add("--geojson", metavar="FILE", help="also write the findings there, in longitude and latitude")
    add("--out", metavar="DIR", help="default: a new folder under runs/ask/")
    add_agent_flags(parser)
    add_model_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from map_agent.asking import feature_collection, folder, geojson
    from map_agent.asking.answers import answer_each

    images, questions = _inputs(flags)
    agent, total = choose_agent(flags), len(images) * len(questions)
    for image in images:  # Every mistake shows before the model is loaded.
        _queries(image, questions, flags)
    out = local_path(flags.out or f"runs/ask/{_slug(images[0])}-{datetime.now():%Y%m%d-%H%M%S}")
    require(not files.visible_names(out), f"{out} is not empty. Choose another --out.")
    target = flags.geojson and files.resolve(flags.geojson)
    require(not (target and target.exists()), f"{flags.geojson} exists already. Choose another --geojson.")
    apply_pixel_limits(flags)
    features, lines = [], list[files.Json]()
    with files.exclusive(out):
        model = open_model(flags)
        try:
            for image in images:
                for answer in answer_each(_queries(image, questions, flags), model, agent):
                    own = out if total == 1 else out / f"{len(lines) + 1:03}-{_slug(image)}"
                    features += geojson.features(answer) if target else []
                    lines.append({"image": image, "question": answer.query.question, "answer": answer.value})
                    _show(answer, is_alone=total == 1)
                    folder.save(answer, own)
                    if total > 1:
                        files.write_atomically(out / "answers.jsonl", files.json_lines(lines))
        finally:  # What was found before an interruption is kept.
            if target and lines:
                files.write_json(target, feature_collection(features))
    terminal.say(f"The pictures and traces are in {out}.", stderr=True)
    if target:
        kinds = collections.Counter(feature["properties"]["kind"] for feature in features)
        counts = f"{kinds['finding']} finding(s), {kinds['answer']} other answer(s) and {kinds['unanswered']}"
        terminal.say(f"{flags.geojson} has {counts} unanswered question(s).", stderr=True)
    missing = sum(line["answer"] is None for line in lines)
    if missing and not flags.model and model.settings.get("name") == CPU_MODEL:
        terminal.warn(f"{CPU_MODEL}, the default on a CPU, is too small for most such questions. See --model.")
    require(not missing, answer.text if total == 1 else f"{missing} of the {total} questions have no answer.")


def _inputs(flags: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The first argument names images, and so do those after it that exist or end like an image's name."""
    names, questions = [flags.image], list(flags.question)
    while questions and (os.path.exists(questions[0]) or questions[0].lower().endswith(SUFFIXES)):  # noqa: PTH110
        names.append(questions.pop(0))
    if flags.questions:
        questions += [
            line.strip() for line in files.read_text(files.resolve(flags.questions)).split("\n") if line.strip()
        ]
    require(questions, "Give a question after the image, or --questions.")
    for question in questions:
        require(
            len(questions) == 1 or re.search(r"\s|[^\x00-\x7f]", question),
            f"{question!r} is one word. Put quotes around each question.",
        )
    images = []
    for name in names:
        inside = [
            str(Path(name, file))
            for file in files.visible_names(files.resolve(name))
            if file.lower().endswith(SUFFIXES)
        ]
        require(inside or not Path(name).is_dir(), f"{name} holds no image. Found {files.describe_contents(name)}.")
        images += inside or [name]
    return images, questions


def _queries(image: str, questions: list[str], flags: argparse.Namespace) -> list["Query"]:
    from map_agent.agent import AnswerType
    from map_agent.asking import places, pose
    from map_agent.imagery import Raster

    raster, answer = Raster(image, flags.bands), flags.answer and AnswerType[flags.answer.upper()]
    if flags.geojson:
        places.check_on_earth(raster)
    return [pose(raster, question, answer, area=flags.area, crs=flags.crs) for question in questions]


def _slug(image: str) -> str:
    return re.sub(r"[^\w-]+", "_", Path(image).stem)[:60]


def _show(answer: "Answer", *, is_alone: bool) -> None:
    query, calls = answer.query, f"{len(answer.outcome.turns)} call(s) to {answer.model.get('name', 'the model')}"
    if not is_alone:
        terminal.say(f"\n{query.raster.path}: {json.dumps(query.question, ensure_ascii=False)}")
    terminal.say(f"{query.reading} If that is wrong, use --answer. It took {calls}.", stderr=True)
    for caveat in answer.caveats:
        terminal.warn(caveat)
    if answer.value is not None or not is_alone:
        terminal.say(answer.text)
