"""Wraps an agent so that it returns a bare answer, for evaluation harnesses that score a reply as it is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from map_agent.asking.answers import Answer
from map_agent.asking.assigning import assign
from map_agent.asking.queries import pose
from map_agent.imagery import Raster
from map_agent.imagery.geometry import bracketed
from map_agent.uhr_micro.agents import Agent
from oddgrid.reading import UNANSWERED
from oddgrid.rollout import Call, Episode, Outcome, ToolCall


def plain_episode(agent: Agent, id: str, image: str | bytes, question: str) -> Episode:
    """Its response is a letter, a count, free text, boxes in the image's pixels, or else why there is no answer."""
    assignment = assign(pose(Raster(image), question), agent)
    query, inner = assignment.query, assignment.episode()

    def step(state: Any, replies: tuple[Any, ...]) -> tuple[Any, Sequence[Call | ToolCall] | str]:
        state, wanted = inner.step(state, replies)
        if not isinstance(wanted, str):
            return state, wanted
        answer = Answer(query, agent, {}, Outcome(id, wanted, state=state))
        value = answer.value
        if value is None:
            unread = f"{UNANSWERED} The model's last reply is not {query.contract.wanted}."
            return state, wanted if wanted.startswith(UNANSWERED) else unread
        text = answer.text
        if isinstance(value, tuple):
            text = bracketed(value[0]) if len(value) == 1 else f"[{', '.join(map(bracketed, value))}]"
        is_partial = answer.findings and (answer.findings.is_incomplete or state.seen < 1 - 1e-9)
        return state, f"{text}\nPart of the area could not be read, so objects may be missing." if is_partial else text

    return dataclasses.replace(inner, id=id, step=step, scene="")
