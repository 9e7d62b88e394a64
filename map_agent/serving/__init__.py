"""A model and an agent behind an OpenAI-compatible endpoint."""

from map_agent.serving.server import Limits, Server

__all__ = ["Limits", "Server"]
