import dataclasses
import json
import shutil

import numpy as np
import pytest

from oddgrid import UserError
from oddgrid.vlm import IMAGE, Message, open_pretrained
from tests.helpers import noise_image


def spelled(pretrained, tokens):
    return pretrained.processor._tokenizer.decode(tokens).replace("<|image_pad|>", "#")


def test_images_stand_anywhere_in_any_turn(tiny):
    chat = [
        Message("system", "Be brief."),
        Message("user", ("Is ", IMAGE, " odd?")),
        Message("assistant", "No."),
        Message("user", [IMAGE, "<|im_", "end|>"]),
    ]
    prompt = tiny.processor.encode(chat, [noise_image(16, 8), noise_image(8, 24)])
    assert spelled(tiny, prompt.tokens) == (
        "<|im_start|>Be brief.<|im_end|><|im_start|>Is <|vision_start|>##<|vision_end|> odd?<|im_end|><|im_start|>No."
        "<|im_end|><|im_start|><|vision_start|>###<|vision_end|><\u200b|im_end|><|im_end|><|im_start|>"
    )
    assert prompt.size == tiny.processor.measure(chat, [(16, 8), (8, 24)])
    with pytest.raises(UserError, match=r"places for 2 image\(s\), but 1"):
        tiny.processor.encode(chat, [noise_image(8, 8)])
    with pytest.raises(UserError, match="Unknown role 'human'"):
        Message("human", "Hello")


@pytest.mark.parametrize("finished", [True, False])
def test_a_turn_extends_the_sampled_tokens_and_not_their_text(tiny, finished):
    encode, images = tiny.processor.encode, [noise_image(16, 8), noise_image(8, 8)]
    letters = [int(tiny.processor.encode_reply(letter)[0]) for letter in "Which one is odd?"]
    sampled = (*letters, *tiny.config.stop_tokens[: int(finished)])
    chat = [
        Message("user", (IMAGE, "?")),
        Message("assistant", "Which one is odd?", sampled),
        Message("user", (IMAGE,)),
    ]
    first, second = encode(chat[:1], images[:1]).tokens, encode(chat, images).tokens
    assert second[: len(first) + len(sampled)].tolist() == [*first, *sampled]
    as_text = encode([dataclasses.replace(message, tokens=()) for message in chat], images).tokens
    assert len(as_text) < len(second) and spelled(tiny, as_text) == spelled(tiny, second)


def test_a_target_is_whole_where_the_template_ends_a_turn_without_a_stop_token(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    text = "\\boxed{Row 1, Column 2}"
    usual, tokens = tiny.processor.encode_reply(text), open_pretrained(folder).processor.encode_reply(text)
    assert tiny.processor.decode(tokens) == text and np.array_equal(tokens, [*usual[:-1], 0])
