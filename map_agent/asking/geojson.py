"""Answers as GeoJSON, in longitude and latitude (RFC 7946)."""

from collections.abc import Iterable

import numpy as np
import shapely

from map_agent.asking import places
from map_agent.asking.answers import Answer
from map_agent.imagery.geometry import bracketed, corners
from oddgrid.io.files import Json


def features(answer: Answer) -> list[Json]:
    """Returns a feature for each box found. Any other answer, or the lack of one, gets the area asked about."""
    query, frame = answer.query, places.map_frame(answer.query.raster, "GeoJSON")
    facts = {
        "image": str(query.raster.path),
        "question": query.question,
        "model": answer.model.get("name"),
        "agent": answer.agent.name,
        "caveats": " ".join(answer.caveats) or None,
    }

    def feature(polygons: shapely.Geometry, **own: object) -> Json:
        return {"type": "Feature", "geometry": frame.to_geojson(polygons), "properties": own | facts}

    if isinstance(answer.value, tuple) and answer.value:
        outlines = (shapely.Polygon(np.reshape(corners(shape), (-1, 2))) for shape in answer.value)
        return [
            feature(one, kind="finding", pixels=bracketed(shape))
            for one, shape in zip(outlines, answer.value, strict=True)
        ]
    if answer.value is None:
        return [feature(query.area, kind="unanswered", answer=None, reason=answer.text)]
    return [feature(query.area, kind="answer", answer=answer.text if answer.value == () else answer.value)]


def feature_collection(found: Iterable[Json]) -> Json:
    return {"type": "FeatureCollection", "features": list(found)}
