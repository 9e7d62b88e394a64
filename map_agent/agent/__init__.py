"""MAP-Agent: a crop-zoom procedure around a frozen model, as a pure step function."""

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.map import map_step
from map_agent.agent.state import Observation, State
from map_agent.agent.wording import read_contract

__all__ = ["AnswerType", "Contract", "Observation", "Situation", "State", "map_step", "read_contract"]
