"""What transformers makes of the same inputs."""

import jax
import numpy as np
import pytest

from oddgrid.vlm import TokenTree, collate, generate
from oddgrid.vlm.scoring import node_states
from tests.helpers import noise_image

torch = pytest.importorskip("torch", reason="parity tests need torch")
transformers = pytest.importorskip("transformers")

TURNS = [
    ("Which one is odd?", [noise_image(56, 24)]),
    ("Compare these two, at some length.", [noise_image(30, 50, 1), noise_image(200, 170, 2)]),
    ("No image.", []),
]


@jax.jit
def reply_logits(model, prompts, replies):
    hidden = node_states(model, prompts, TokenTree.unshared(replies))
    return model.decoder.logits(hidden).reshape(*replies.shape, -1)


def load_theirs(folder):
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


def chat(text, images):
    return [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]}]


def qwen_inputs(folder, text, images, tools=None):
    """What Qwen3VLProcessor does; it cannot be loaded without torchvision."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = chat(text, images) if isinstance(text, str) else text
    rendered = tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)
    inputs = {}
    if images:
        inputs = dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
        for grid in inputs["image_grid_thw"]:
            rendered = rendered.replace("<|image_pad|>", "@" * (int(grid.prod()) // 4), 1)
    ids = tokenizer(rendered.replace("@", "<|image_pad|>"), return_tensors="pt").input_ids
    is_image = ids == tokenizer.convert_tokens_to_ids("<|image_pad|>")
    return {
        **inputs,
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": is_image.int(),
    }


def smol_inputs(folder, text, images, **options):
    # For images, SmolVLM2's processor is SmolVLM's. Its own class also makes one for videos, which needs torchvision.
    processor = transformers.Idefics3Processor.from_pretrained(folder)
    rendered = processor.apply_chat_template(chat(text, images), add_generation_prompt=True)
    return dict(processor(text=rendered, images=[images], return_tensors="pt", **options))


def assert_same_model(ours, prompts, theirs, their_inputs, tokens):
    """Ours runs the prompts as one padded batch; theirs runs each alone."""
    batch = collate(prompts, ours.config)
    replies = generate(ours, batch, max_tokens=tokens)
    logits = reply_logits(ours, batch, replies.tokens)
    for row, (prompt, inputs) in enumerate(zip(prompts, their_inputs, strict=True)):
        assert prompt.tokens.tolist() == inputs["input_ids"][0].tolist()
        out = theirs.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            suppress_tokens=list(ours.config.placeholders),
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = int(replies.lengths[row, 0])
        assert replies.tokens[row, 0, :length].tolist() == out.sequences[0, len(prompt.tokens) :].tolist()
        np.testing.assert_allclose(logits[row, 0, :length], torch.cat(out.logits), atol=1e-3, rtol=0)
