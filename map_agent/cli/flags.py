"""The flags that choose an agent, which `ask`, `serve` and `eval.py` share."""

import argparse
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from oddgrid.cli.command import names, natural, positive
from oddgrid.cli.models import takes_tools

if TYPE_CHECKING:
    from map_agent.training import ZoomTask
    from map_agent.uhr_micro.agents import Agent
    from oddgrid.io.files import Json
    from oddgrid.vqa.env import StartAgent


def add_agent_flags(parser: argparse.ArgumentParser, *, has_bands: bool = True, default: str = "map") -> None:
    add = parser.add_argument_group("agent").add_argument
    add(
        "--agent",
        type=agent_name,
        default=default,
        help=f"map, search, zoom, direct or your own MODULE:OBJECT (default: {default})",
    )
    if has_bands:
        add("--bands", type=bands, default=[], metavar="R,G,B", help="one or three bands to show, counted from 1")
    add = parser.add_argument_group(
        "--agent=search", "A workdir that was trained on tiles has its own defaults."
    ).add_argument
    add("--budget", type=positive, metavar="CALLS", help="the most for a question (default: 1000)")
    add("--tile", type=positive, metavar="PX", help="the side of each picture (default: 1024)")
    add(
        "--tile_answer",
        choices=["auto", "boxes", "count"],
        help="what a tile is asked for (default: boxes, or else a count)",
    )
    add("--object_size", metavar="LENGTH", help="such as 40m or 80px; shrinks the tiles until that spans 32 px")
    add("--resolution", metavar="LENGTH", help="such as 0.5m; shrinks the tiles until a pixel covers that")
    add = parser.add_argument_group("--agent=map", "For ablations. The defaults are the paper's.").add_argument
    add("--max_views", type=positive, metavar="N", help="default: 8")
    add("--window", type=positive, metavar="PX", help="the side of a view (default: 1024)")
    add(
        "--no_glance",
        dest="glance",
        action="store_const",
        const=False,
        help="no provisional answer from the whole image",
    )
    add("--no_gap_step", dest="gap_step", action="store_const", const=False, help="no tiles over what the views missed")
    add = parser.add_argument_group(
        "--agent=zoom", "A workdir that was trained to zoom has its own defaults."
    ).add_argument
    add("--action", type=str.lower, choices=["box", "cell"], help="default: box, if the model can call tools")
    add("--zooms", type=natural, metavar="N", help="the most for a question (default: 3)")
    add("--view_side", type=positive, metavar="PX", help="limits a view's size (default: 512 for cell)")
    add("--lattice", type=positive, metavar="N", help="the rows and columns, for cell (default: 4)")


def agent_name(text: str) -> str:
    return text if ":" in text else text.lower()


def bands(text: str) -> list[int]:
    if len(names(text)) not in (1, 3):
        raise argparse.ArgumentTypeError(f"expected one band or three, as in 3,2,1, not {text!r}")
    return [positive(name) for name in names(text)]


def trained_task(flags: argparse.Namespace) -> "ZoomTask | None":
    """What `--model` was trained on, if it is a workdir of configs/zoom_grpo.py."""
    from map_agent.training import ZoomTask
    from oddgrid.train.workdir.models import trained_settings

    keys = dict(run.task) if (run := trained_settings(flags.model)) else {}
    return ZoomTask(**keys) if keys.pop("name", "") == "zoom" else None


def choose_agent(flags: argparse.Namespace) -> "Agent":
    from map_agent.agent import ZoomSettings
    from map_agent.agent.search.sweep import SweepSettings
    from map_agent.agent.state import MapSettings
    from map_agent.uhr_micro.agents import AUTO, Agent

    given = {"action": flags.action, "zooms": flags.zooms, "side": flags.view_side, "lattice": flags.lattice}
    given = {key: value for key, value in given.items() if value is not None}
    task = trained_task(flags) if flags.agent in ("zoom", "search", AUTO) else None
    sweep = _settings(SweepSettings, flags, task.agent.sweep if task and flags.agent != "zoom" else None)
    ablation = _settings(MapSettings, flags)
    if flags.agent != "zoom":
        return Agent(flags.agent, flags.budget, None, ZoomSettings() if given else None, sweep, ablation)
    if not (zoom := task and task.agent.zoom):
        zoom = ZoomSettings(flags.action or ("box" if takes_tools(flags) else "cell"))
    return Agent("zoom", flags.budget, None, dataclasses.replace(zoom, **given), sweep, ablation)


def _settings(kind: Any, flags: argparse.Namespace, trained: Any = None) -> Any:
    """From the flags that are named as its fields, over those that the model was trained with. None if neither is."""
    given = {one.name: value for one in dataclasses.fields(kind) if (value := getattr(flags, one.name)) is not None}
    if trained and given.keys() & {"object_size", "resolution"}:  # They are two ways to give one scale.
        trained = dataclasses.replace(trained, object_size="", resolution="")
    return dataclasses.replace(trained or kind(), **given) if given else trained


def apply_pixel_limits(flags: argparse.Namespace) -> None:
    """Unless told otherwise, images are resized as in the model's training to zoom, or in the agent's published run."""
    from map_agent.uhr_micro.agents import Agent

    if flags.min_pixels is None and flags.max_pixels is None and not trained_task(flags):
        flags.min_pixels, flags.max_pixels = Agent(flags.agent).pixel_limits


def for_questions(flags: argparse.Namespace) -> "tuple[StartAgent, Json] | None":
    """The `--agent` of `eval.py --bench=vqa`, and its settings. None puts the questions to the model as they are."""
    from map_agent.agent import VERSION
    from map_agent.asking.plain import plain_episode
    from oddgrid.io.contents import CONTENTS

    if (agent := choose_agent(flags)).name == "direct":
        return None
    apply_pixel_limits(flags)
    return functools.partial(plain_episode, agent), agent.settings | {
        "agent_version": VERSION,
        CONTENTS: agent.contents,
    }
