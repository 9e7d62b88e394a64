"""Crop-zoom procedures as pure step functions: MAP-Agent, the search, and a model that zooms by itself."""

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.map import map_step
from map_agent.agent.search import SearchState, search_step
from map_agent.agent.state import Observation, State
from map_agent.agent.wording import read_contract
from map_agent.agent.zoom import ZoomSettings, ZoomState, zoom_step

VERSION = 3  # Raised when the same question and replies lead to other calls or another answer.

__all__ = [
    "VERSION",
    "AnswerType",
    "Contract",
    "Observation",
    "SearchState",
    "Situation",
    "State",
    "ZoomSettings",
    "ZoomState",
    "map_step",
    "read_contract",
    "search_step",
    "zoom_step",
]
