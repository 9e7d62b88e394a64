"""Answers as GeoJSON, in longitude and latitude (RFC 7946)."""

from collections.abc import Iterable

import numpy as np
import shapely

from map_agent.asking import places
from map_agent.asking.answers import Answer
from map_agent.imagery.geometry import bracketed, corners
from oddgrid.io.files import Json


def features(answer: Answer) -> list[Json]:
    """A feature for each object that was found. An answer that is no box, or the lack of one, gets the area too."""
    query, frame = answer.query, places.map_frame(answer.query.raster, "GeoJSON")
    facts = {
        "image": str(query.raster.path),
        "question": query.question,
        "model": answer.model.get("name"),
        "agent": answer.agent.name,
        "caveats": " ".join(answer.caveats) or None,
        "seen": answer.coverage and round(answer.coverage.share, 6),
        "scale": answer.coverage and (answer.coverage.scale or answer.coverage.overview_scale),
        "coverage": answer.coverage and answer.coverage.describe(),
        "lower_bound": answer.is_lower_bound,
    }

    def feature(polygons: shapely.Geometry, **own: object) -> Json:
        return {"type": "Feature", "geometry": frame.to_geojson(polygons), "properties": own | facts}

    found = [
        feature(shapely.Polygon(np.reshape(corners(shape), (-1, 2))), kind="finding", pixels=bracketed(shape))
        for shape in answer.places
    ]
    if answer.value is None:
        return [feature(query.area, kind="unanswered", answer=None, reason=answer.text)]
    if isinstance(answer.value, tuple):
        return found or [feature(query.area, kind="answer", answer=answer.text)]
    by_polygon = (
        answer.value if isinstance(answer.value, dict) else answer.findings.by_polygon if answer.findings else {}
    )
    parts = [feature(query.polygons[name], kind="polygon", name=name, answer=own) for name, own in by_polygon.items()]
    total = [] if isinstance(answer.value, dict) else [feature(query.area, kind="answer", answer=answer.value)]
    return [*total, *parts, *found]


def feature_collection(found: Iterable[Json]) -> Json:
    return {"type": "FeatureCollection", "features": list(found)}
