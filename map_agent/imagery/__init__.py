"""Windows of large rasters, and the coordinate frames of the views that a model is shown."""

from map_agent.imagery import views
from map_agent.imagery.geometry import Rect
from map_agent.imagery.raster import Raster
from map_agent.imagery.views import View

__all__ = ["Raster", "Rect", "View", "views"]
