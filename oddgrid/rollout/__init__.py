"""Models, and the episodes that training, validation and evaluation run them through."""

from oddgrid.rollout.driver import run_episodes
from oddgrid.rollout.endpoint import EndpointModel
from oddgrid.rollout.episodes import (
    Call,
    Episode,
    FinalAnswer,
    Outcome,
    ToolCall,
    Turn,
    one_question,
    replay,
    single_call,
)
from oddgrid.rollout.jax_model import JaxModel
from oddgrid.rollout.models import Model, Reply, Request, Sampling
from oddgrid.vlm import IMAGE, Message

__all__ = [
    "IMAGE",
    "Call",
    "EndpointModel",
    "Episode",
    "FinalAnswer",
    "JaxModel",
    "Message",
    "Model",
    "Outcome",
    "Reply",
    "Request",
    "Sampling",
    "ToolCall",
    "Turn",
    "one_question",
    "replay",
    "run_episodes",
    "single_call",
]
