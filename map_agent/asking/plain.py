"""An agent as one question in and one bare answer out, for harnesses that score a reply as it is."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from map_agent.agent import VERSION
from map_agent.asking.answers import Answer, episode_for
from map_agent.asking.queries import pose
from map_agent.imagery import Raster
from map_agent.imagery.geometry import bracketed
from map_agent.uhr_micro.agents import Agent
from oddgrid.io.files import Json
from oddgrid.rollout import Call, Episode, Outcome


def plain_episode(agent: Agent, id: str, image: str | bytes, question: str) -> Episode:
    """Its response is a letter, a count, free text, or boxes in the image's pixels. It is empty if there is none."""
    query = pose(Raster(image), question)
    inner = episode_for(query, agent)

    def step(state: Any, replies: tuple[Any, ...]) -> tuple[Any, tuple[Call, ...] | str]:
        state, wanted = inner.step(state, replies)
        if not isinstance(wanted, str):
            return state, wanted
        value = Answer(query, agent, {}, Outcome(id, wanted)).value
        if isinstance(value, tuple):
            return state, bracketed(value[0]) if len(value) == 1 else f"[{', '.join(map(bracketed, value))}]"
        return state, "" if value is None else str(value)

    return dataclasses.replace(inner, id=id, step=step, scene="")


def for_questions(flags: argparse.Namespace) -> tuple[Callable[[str, str | bytes, str], Episode], Json]:
    """The `--agent` of `eval.py --bench=vqa`, and its settings."""
    agent = Agent(flags.agent if ":" in flags.agent else flags.agent.lower(), flags.budget)
    if flags.min_pixels is None and flags.max_pixels is None:
        flags.min_pixels, flags.max_pixels = agent.pixel_limits
    return functools.partial(plain_episode, agent), agent.settings | {"agent_version": VERSION}
