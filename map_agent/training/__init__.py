"""Teaches a model to zoom: UHR-Micro's layout and the zoom agent as a training task."""

from map_agent.training.rewards import zoom_reward
from map_agent.training.task import ZoomTask

__all__ = ["ZoomTask", "zoom_reward"]
