"""The agents, by name. Each starts from a question's text and its image's size, and nothing else."""

from typing import Any

from map_agent.agent import State, map_step, read_contract
from map_agent.uhr_micro.prompt import direct_call
from map_agent.uhr_micro.protocols import Frame
from map_agent.uhr_micro.tasks import Kind
from oddgrid.evaluation import single_call
from oddgrid.evaluation.episodes import Step

AGENTS = ("map", "direct")

# Qwen3-VL's least and largest image area in each agent's published run.
PIXEL_LIMITS = {"map": (768 * 32**2, 12_800 * 32**2), "direct": (65_536, 16_777_216)}


def start(agent: str, question: str, kind: Kind | None, frame: Frame) -> tuple[Any, Step]:
    """The first state and the step function. `kind` picks the direct prompt's output rule; MAP never sees it."""
    if agent == "direct":
        return direct_call(question, kind, frame), single_call
    return State(read_contract(question, frame.size)), map_step
