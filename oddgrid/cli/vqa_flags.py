"""`--bench=vqa`."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from oddgrid.cli.command import names, positive
from oddgrid.io import registry
from oddgrid.io.errors import UserError, require

if TYPE_CHECKING:
    from oddgrid.vqa import VqaBenchmark
    from oddgrid.vqa.sources import Source

_ROLES = ("prompt", "answer", "images")


def _add_flags(parser: argparse.ArgumentParser) -> None:
    about = "--data is a file, a folder, a hub name, vstar, hrbench_4k, hrbench_8k, xlrs_lite or mme_realworld_lite."
    add = parser.add_argument_group(
        "vqa", f"{about} A workdir's own reward, template and columns are the defaults."
    ).add_argument
    add(
        "--reward",
        metavar="NAME,..",
        help="auto (the default), exact, choice, number, yes_no, iou, format or MODULE:FUNCTION",
    )
    add("--group_by", type=names, default=[], metavar="COLUMN,..", help="default: category, if there is one")
    add("--samples", type=positive, default=1, metavar="K", help="replies to each record, for pass@k")
    add("--temperature", type=float, help="default: 0, or 1 with --samples")
    add("--top_p", type=float, default=1.0, help="for nucleus sampling (default: 1)")
    add("--template", metavar="TEXT", help="the prompt, which may quote columns as {name}")
    add("--system", metavar="TEXT", help="a system prompt, for records that have none")
    add("--image_root", metavar="DIR", help="where the images' relative paths start")
    add("--first_index", choices=["0", "1"], help="what the answers count the options from, if they are indices")
    for role in _ROLES:
        add(f"--{role}_column", metavar="NAME", help="default: guessed")
    registry.find("agents", "add_flags")(parser, has_bands=False, default="direct")


def _create(flags: argparse.Namespace) -> "VqaBenchmark":
    from oddgrid.rollout import Sampling
    from oddgrid.train.workdir.models import trained_settings
    from oddgrid.vqa import Columns, VqaBenchmark
    from oddgrid.vqa.rewards import AUTO
    from oddgrid.vqa.sources import BENCHMARKS

    run = trained_settings(flags.model)
    task = run.task if run and run.task["name"] == "vqa" else {}
    data = flags.data or task.get("validation", "")
    require(data, "Give --data: a file, a folder or a hub name.")
    # A public benchmark has its own columns and wording.
    own = {} if data.lower() in BENCHMARKS else task

    def setting(name: str, stored: str | None) -> str:
        return (stored or "") if getattr(flags, name) is None else getattr(flags, name)

    columns = Columns(
        **{role: setting(f"{role}_column", own.get("columns", {}).get(role)) for role in _ROLES},
        **{key: setting(key, own.get(key)) for key in ("template", "system", "image_root", "first_index")},
    )
    temperature = float(flags.samples > 1) if flags.temperature is None else flags.temperature
    require(temperature or flags.top_p == 1, "--top_p needs a --temperature above 0.")
    return VqaBenchmark(
        data,
        flags.split if flags.data else "validation",
        columns=columns,
        reward=flags.reward or own.get("reward", AUTO),
        group_by=flags.group_by,
        groups=flags.tasks,
        limit=flags.limit,
        seed=flags.seed,
        samples=flags.samples,
        sampling=Sampling(temperature, flags.seed, flags.top_p) if temperature else None,
        max_tokens=run.grpo.max_reply_tokens if run and own else 1024,
        agent=None if flags.predictions else registry.find("agents", "for_questions")(flags),
        trained_on=_training_data(task.get("train", ""), data),
    )


def _training_data(locations: str, evaluated: str) -> "list[Source]":
    """Only what is at hand, or is being fetched anyway."""
    from oddgrid.vqa.sources import find

    found = []
    for location in {locations, *(one.rpartition("*")[2].strip() for one in locations.split(","))}:
        place = location.partition(":")[0]
        with contextlib.suppress(UserError):
            if place and (Path(place).exists() or location == evaluated):
                found.append(find(location, "train"))
    return found


VQA = registry.BenchmarkEntry(_create, _add_flags)
