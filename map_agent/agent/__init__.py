"""Crop-zoom procedures around a frozen model, as pure step functions: MAP-Agent, and a best-first search."""

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.map import map_step
from map_agent.agent.search import SearchState, search_step
from map_agent.agent.state import Observation, State
from map_agent.agent.wording import read_contract

VERSION = 2  # Raised when the same question and replies lead to other calls or another answer.

__all__ = [
    "VERSION",
    "AnswerType",
    "Contract",
    "Observation",
    "SearchState",
    "Situation",
    "State",
    "map_step",
    "read_contract",
    "search_step",
]
