"""Questions about a user's own images, outside any benchmark."""

from map_agent.asking.answers import Answer, answer_all, ask
from map_agent.asking.geojson import feature_collection, features
from map_agent.asking.queries import Query, pose

__all__ = ["Answer", "Query", "answer_all", "ask", "feature_collection", "features", "pose"]
