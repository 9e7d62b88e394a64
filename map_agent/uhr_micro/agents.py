"""The agents, by name. Each starts from a question's text, its answer's type and its image's size."""

from dataclasses import dataclass
from typing import Any

from map_agent.agent import Contract, SearchState, State, map_step, read_contract, search_step
from map_agent.agent.search import DEFAULT_BUDGET, LEAST_BUDGET
from map_agent.uhr_micro.prompt import TEMPLATE, direct_call
from map_agent.uhr_micro.protocols import Frame
from map_agent.uhr_micro.tasks import ANSWER_TYPES, Kind
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.rollout import single_call
from oddgrid.rollout.episodes import Step

# Qwen3-VL's least and largest image area: as in the published runs, and for `search` as for `map`.
PIXEL_LIMITS = {**dict.fromkeys(("map", "search"), (768 * 32**2, 12_800 * 32**2)), "direct": (65_536, 16_777_216)}


@dataclass(frozen=True)
class Agent:
    name: str = "map"
    budget: int | None = None  # The most calls that `search` may make for a question.
    template: str | None = None  # Replaces the prompt of `direct`.

    def __post_init__(self) -> None:
        if self.name not in PIXEL_LIMITS:
            raise unknown("agent", self.name, PIXEL_LIMITS)
        require(self.budget is None or self.name == "search", "--budget is for --agent=search.")
        require(self.budget is None or self.budget >= LEAST_BUDGET, f"--budget must be at least {LEAST_BUDGET}.")
        require(self.template is None or self.name == "direct", "--prompt is for --agent=direct.")
        require("{question}" in (self.template or TEMPLATE).lower(), "The --prompt template lacks {question}.")

    @classmethod
    def from_settings(cls, stored: Json) -> "Agent":
        return cls(stored["agent"], stored.get("budget"), stored.get("template"))

    @property
    def settings(self) -> Json:
        budget = self.budget or DEFAULT_BUDGET if self.name == "search" else None
        return {"agent": self.name, "budget": budget, "template": self.template}

    def start(
        self, question: str, kind: Kind | None, frame: Frame, contract: Contract | None = None
    ) -> tuple[Any, Step]:
        """The first state and the step function. `contract` is the question's reading, if it has been read already."""
        if self.name == "direct":
            return direct_call(question, kind, frame, self.template or TEMPLATE), single_call
        contract = contract or read_contract(question, frame.size, ANSWER_TYPES[kind] if kind else None)
        return (
            (State(contract), map_step)
            if self.name == "map"
            else (SearchState(contract, self.settings["budget"]), search_step)
        )
