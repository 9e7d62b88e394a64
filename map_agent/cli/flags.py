"""Flags that `map-agent ask` and `eval.py --bench=uhr_micro` share."""

import argparse

from oddgrid.cli.command import names, positive


def add_agent_flags(parser: argparse.ArgumentParser, *, has_bands: bool = True) -> None:
    add = parser.add_argument_group("agent").add_argument
    add("--agent", type=agent_name, default="map", help="map (the default), search, direct, or your own MODULE:OBJECT")
    add("--budget", type=positive, metavar="CALLS", help="the most that search may make for a question (default: 160)")
    if has_bands:
        add("--bands", type=bands, default=[], metavar="R,G,B", help="one or three bands to show, counted from 1")


def agent_name(text: str) -> str:
    return text if ":" in text else text.lower()


def bands(text: str) -> list[int]:
    if len(names(text)) not in (1, 3):
        raise argparse.ArgumentTypeError(f"expected one band or three, as in 3,2,1, not {text!r}")
    return [positive(name) for name in names(text)]


def apply_pixel_limits(flags: argparse.Namespace) -> None:
    """Unless told otherwise, images are resized for Qwen3-VL and for endpoints as in the agent's published run."""
    from map_agent.uhr_micro.agents import Agent

    if flags.min_pixels is None and flags.max_pixels is None:
        flags.min_pixels, flags.max_pixels = Agent(flags.agent).pixel_limits
