"""Qwen3-VL and SmolVLM in Flax NNX: loading, preprocessing, generation, scoring and export."""

from oddgrid.vlm.config import Compute, Lora, ModelConfig
from oddgrid.vlm.family import ImageOptions
from oddgrid.vlm.generation import Replies, generate
from oddgrid.vlm.messages import IMAGE, Message
from oddgrid.vlm.model import VLM
from oddgrid.vlm.pretrained import Pretrained, open_pretrained
from oddgrid.vlm.processor import Processor
from oddgrid.vlm.prompts import Bucket, Prompt, PromptBatch, collate
from oddgrid.vlm.scoring import score, score_tree
from oddgrid.vlm.tiny import TinySize, create_tiny
from oddgrid.vlm.trees import TokenTree

__all__ = [
    "IMAGE",
    "VLM",
    "Bucket",
    "Compute",
    "ImageOptions",
    "Lora",
    "Message",
    "ModelConfig",
    "Pretrained",
    "Processor",
    "Prompt",
    "PromptBatch",
    "Replies",
    "TinySize",
    "TokenTree",
    "collate",
    "create_tiny",
    "generate",
    "open_pretrained",
    "score",
    "score_tree",
]
