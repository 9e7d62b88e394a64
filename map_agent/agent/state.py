"""The state of MAP-Agent during one question. Observations are only ever appended."""

from dataclasses import dataclass

from map_agent.agent.contract import Contract
from map_agent.agent.replies import Missing, Value
from map_agent.imagery.geometry import Point, Rect
from map_agent.imagery.views import WINDOW, View
from oddgrid.io.errors import require


@dataclass(frozen=True)
class Observation:
    number: int  # From 1; the glance is 0.
    view: View
    side: str  # "A" or "B" in a question about two places.
    text: str
    value: Value

    @property
    def found(self) -> bool:
        return not isinstance(self.value, Missing)


@dataclass(frozen=True)
class MapSettings:
    """The defaults are the paper's. The others are for ablations."""

    max_views: int = 8
    window: int = WINDOW
    glance: bool = True
    gap_step: bool = True

    def __post_init__(self) -> None:
        require(1 <= self.max_views <= 64, f"--max_views must be from 1 to 64, not {self.max_views}.")
        require(32 <= self.window <= 4096, f"--window must be from 32 to 4096 pixels, not {self.window}.")


@dataclass(frozen=True)
class State:
    contract: Contract
    settings: MapSettings = MapSettings()
    oracle: tuple[Point, ...] = ()  # A control: the views go to these true places, and not where the model proposes.
    awaiting: str = "start"  # The purpose of the calls whose replies are awaited.
    pending: tuple[View, ...] = ()  # The views of those calls, if each asks about one view.
    observations: tuple[Observation, ...] = ()
    glance: Observation | None = None

    @property
    def footprints(self) -> list[Rect]:
        return [observation.view.footprint(self.contract.size) for observation in self.observations]

    @property
    def coverage(self) -> list[float]:
        """For each given region, the share that its own view shows. Empty if the views were proposed."""
        return [
            region.clip(seen).area / region.area
            for region, seen in zip(self.contract.given, self.footprints, strict=False)
        ]

    @property
    def unreadable(self) -> int:
        """How many replies about a view could not be read. The composer is given their text."""
        return sum(one.value is Missing.INVALID for one in (*self.observations, self.glance) if one)

    @property
    def tiles(self) -> list[Observation]:
        return [observation for observation in self.observations if observation.view.kind == "tile"]
