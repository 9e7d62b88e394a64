"""What SFT teaches from a user's records."""

import json
import shutil

import numpy as np
import pytest

from oddgrid.rollout import JaxModel, Request
from oddgrid.train import ALGORITHMS, Settings
from oddgrid.train.batching.listed import ListedReplies
from oddgrid.vlm import open_pretrained
from oddgrid.vqa import VqaTask

TRACE = "There is one on the left and one on the right, so 2"
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<think>\n\n</think>\n\n' if m.role == 'assistant' }}"
    "{{ m.content[0].text }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)


def chat(*texts, **first_reply):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [turns[0], turns[1] | first_reply, *turns[2:]]


@pytest.mark.parametrize(
    ("row", "taught"),
    [
        ({"messages": chat("Colour?", "red", "Flat?", "yes")}, ["red", "yes"]),
        ({"messages": chat("Colour?", "red", "Flat?", "yes", weight=0)}, ["yes"]),
        ({"prompt": chat("Colour?", "red", "Flat?"), "completion": "yes"}, ["yes"]),
        ({"messages": chat("How many?", "Two hulls."), "answer": 2}, ["Two hulls."]),
        ({"question": "How many?", "response": TRACE, "answer": 2}, [TRACE]),
        ({"question": "How many?", "solution": TRACE, "answer": "2"}, [TRACE]),
        ({"question": "How many?", "response": "5", "answer": 2}, ["2"]),
        ({"question": "How many?", "reasoning": "Hulls.", "answer": 2}, ["<think>\nHulls.\n</think>\n\n2"]),
        ({"question": "What?", "answer": ["auto", "car", "car"]}, ["car"]),
    ],
)
def test_the_replies_that_are_taught(tiny, tmp_path, row, taught):
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    env = VqaTask(train=f"{tmp_path}/a.jsonl", validation=f"{tmp_path}/b.jsonl", system="Be brief.")
    (example,) = env.load().train
    (outcome,) = ListedReplies(ALGORITHMS["sft"], env, tiny.processor, Settings()).group(example).outcomes
    assert [tiny.processor.decode(np.array(turn.reply.tokens)) for turn in outcome.turns] == taught


def test_a_thinking_template_opens_the_thought_once(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    processor = (thinking := open_pretrained(folder)).processor
    replies = [processor.decode(processor.encode_reply(text)) for text in ("<think>\nHulls.\n</think>\n\n2", "2")]
    assert replies == ["Hulls.\n</think>\n\n2", "\n</think>\n\n2"]
    assert JaxModel.load(thinking, "").answer([Request("?", (), 1)])[0].prefill == "<think>\n"
