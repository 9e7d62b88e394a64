"""The agents, by name. Each starts from a question's text, its answer's type and its image's size."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from map_agent.agent import (
    Contract,
    SearchState,
    State,
    ZoomSettings,
    ZoomState,
    map_step,
    read_contract,
    search_step,
    zoom_step,
)
from map_agent.agent.search import DEFAULT_BUDGET
from map_agent.agent.search.query import SearchQuery
from map_agent.agent.search.sweep import SweepSettings
from map_agent.agent.search.terrain import Terrain
from map_agent.agent.state import MapSettings
from map_agent.imagery import View
from map_agent.imagery.geometry import Point
from map_agent.questions.protocols import Frame
from map_agent.questions.tasks import ANSWER_TYPES, Kind
from map_agent.uhr_micro.prompt import TEMPLATE, direct_call
from oddgrid import reading
from oddgrid.io import registry, sources
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.rollout import Call, single_call
from oddgrid.rollout.episodes import Step

# Qwen3-VL's least and largest image area: as in the published runs, and for `search` as for `map`.
PIXEL_LIMITS = {**dict.fromkeys(("map", "search"), (768 * 32**2, 12_800 * 32**2)), "direct": (65_536, 16_777_216)}
NAMES = (*PIXEL_LIMITS, "zoom")
AUTO = "auto"  # For `ask`, which gives each question to the search or to MAP.
_FOR_SEARCH = "--budget, --tile, --tile_answer, --object_size and --resolution are for --agent=search."
_FOR_MAP = "--max_views, --window, --no_glance and --no_gap_step are for --agent=map."
_OWN_FORM = "a function that takes a Contract and returns a first state and a step function"


@dataclass(frozen=True)
class Agent:
    name: str = "map"  # Or `module:object`, a function from a `Contract` to a first state and a step function.
    budget: int | None = None  # The most calls that `search` may make for a question.
    template: str | None = None  # Replaces the prompt of `direct`.
    zoom: ZoomSettings | None = None  # For `zoom`, which by default has `ZoomSettings()`.
    sweep: SweepSettings | None = None  # Likewise for `search`...
    ablation: MapSettings | None = None  # ...and for `map`.

    def __post_init__(self) -> None:
        if ":" in self.name:
            _ = self._own
        elif self.name not in (*NAMES, AUTO):
            raise unknown("agent", self.name, [*NAMES, "module:object"])
        require(not (self.budget or self.sweep) or self.name in ("search", AUTO), _FOR_SEARCH)
        require(self.ablation is None or self.name == "map", _FOR_MAP)
        require(
            self.zoom is None or self.name == "zoom",
            "--action, --zooms, --view_side and --lattice are for --agent=zoom.",
        )
        require(self.template is None or self.name == "direct", "--prompt is for --agent=direct.")
        require("{question}" in (self.template or TEMPLATE).lower(), "The --prompt template lacks {question}.")

    @functools.cached_property
    def _own(self) -> Callable[[Contract], Any]:
        start = registry.load("agent", self.name)
        try:
            inspect.signature(start).bind(None)
        except (TypeError, ValueError) as error:
            raise UserError(f"The agent {self.name!r} must be {_OWN_FORM} ({error}).") from error
        return start

    @property
    def pixel_limits(self) -> tuple[int, int] | tuple[None, None]:
        """`zoom` gives its views their sizes itself."""
        return (None, None) if self.name == "zoom" else PIXEL_LIMITS.get(self.name, PIXEL_LIMITS["map"])

    @classmethod
    def from_settings(cls, stored: Json) -> "Agent":
        zoom = ZoomSettings(**stored["zoom"]) if "zoom" in stored else None
        sweep = SweepSettings(**stored["sweep"]) if "sweep" in stored else None
        ablation = MapSettings(**stored["ablation"]) if "ablation" in stored else None
        return cls(stored["agent"], stored.get("budget"), stored.get("template"), zoom, sweep, ablation)

    @property
    def settings(self) -> Json:
        budget = self.budget or DEFAULT_BUDGET if self.name == "search" else None
        zoom = {"zoom": dataclasses.asdict(self.zoom or ZoomSettings())} if self.name == "zoom" else {}
        own = {key: dataclasses.asdict(one) for key, one in (("sweep", self.sweep), ("ablation", self.ablation)) if one}
        return {"agent": self.name, "budget": budget, "template": self.template, **zoom, **own}

    @property
    def contents(self) -> Json:
        """The version of the lenient reader, and digests of the code of a user's own agent."""
        return {"reader": reading.VERSION} | (sources.digests(self.name) if ":" in self.name else {})

    def start(
        self,
        question: str,
        kind: Kind | None,
        frame: Frame,
        contract: Contract | None = None,
        oracle: Sequence[Point] = (),
    ) -> tuple[Any, Step]:
        """The first state and the step function. `contract` is the question's reading, if it has been read already.

        `oracle` is a control for `map`: the true places, at which it then looks.
        """
        if self.name == "direct":
            return direct_call(question, kind, frame, self.template or TEMPLATE), single_call
        contract = contract or read_contract(question, frame.size, ANSWER_TYPES[kind] if kind else None)
        if ":" in self.name:
            started = self._own(contract)
            is_pair = isinstance(started, tuple) and len(started) == 2 and callable(started[1])
            require(is_pair, f"The agent {self.name!r} must be {_OWN_FORM}, but it returned {started!r:.60}.")
            return started[0], functools.partial(self._checked, started[1])
        if self.name == "zoom":
            return ZoomState(contract, self.zoom or ZoomSettings()), zoom_step
        if self.name == "map":
            return State(contract, self.ablation or MapSettings(), tuple(oracle)), map_step
        return self.search_state(contract), search_step

    def search_state(
        self, contract: Contract, query: SearchQuery | None = None, terrain: Terrain | None = None
    ) -> SearchState:
        budget, settings = self.budget or DEFAULT_BUDGET, self.sweep or SweepSettings()
        return SearchState(contract, budget, settings, query, terrain or Terrain())

    def _checked(self, step: Step, state: Any, replies: tuple[Any, ...]) -> tuple[Any, tuple[Call, ...] | str]:
        result: Any = step(state, replies)
        wanted: Any = result[1] if isinstance(result, tuple) and len(result) == 2 else None
        is_calls = isinstance(wanted, tuple | list) and wanted and all(isinstance(call, Call) for call in wanted)
        require(
            isinstance(wanted, str)
            or (is_calls and all(isinstance(v, View) for call in wanted or () for v in call.views)),
            f"The step of {self.name!r} must return a state, and either its answer or calls whose views are Views; "
            f"it returned {result!r:.80}.",
        )
        return result[0], wanted if isinstance(wanted, str) else tuple(wanted or ())
