"""What the search knows of an image before any call: its ground, the area that is asked about, and what is blank."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import shapely

from map_agent.imagery.ground import Ground
from oddgrid.io.files import Json


@dataclass(frozen=True)
class Terrain:
    """Its shapes are in the image's pixels."""

    ground: Ground = Ground()
    polygons: Mapping[str, shapely.Geometry] = field(default_factory=dict)  # By name. With none, the whole image.
    blank: shapely.Geometry = field(default_factory=shapely.Polygon)  # Of one colour, so that nothing can be there.
    missing: shapely.Geometry = field(default_factory=shapely.Polygon)  # The part of that which has no imagery.

    @property
    def stored(self) -> Json:
        polygons = {name: _text(polygon) for name, polygon in self.polygons.items()}
        return {"ground": self.ground, "polygons": polygons, "blank": _text(self.blank), "missing": _text(self.missing)}

    @classmethod
    def from_stored(cls, stored: Json) -> "Terrain":
        east, north, unit = stored["ground"]
        polygons = {name: shapely.from_wkt(text) for name, text in stored["polygons"].items()}
        return cls(
            Ground(tuple(east), tuple(north), unit), polygons, *shapely.from_wkt([stored["blank"], stored["missing"]])
        )


def _text(geometry: shapely.Geometry) -> str:
    return shapely.to_wkt(geometry, rounding_precision=-1)
