"""Times batched greedy evaluation beside transformers' `generate`, from images and text to text.

    python benchmarks/greedy.py [--batch=8] [--tokens=16]

SmolVLM-256M-Instruct in float32, without image splitting. Each side answers one batch to warm up, and is timed on
other images. The replies must be the same.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence

import torch
import transformers
from PIL import Image
from workload import SMOLVLM, grids

from oddgrid.rollout import JaxModel, Request
from oddgrid.vlm import ImageOptions, open_pretrained

Answer = Callable[[Sequence[tuple[str, Image.Image]]], list[str]]


def _ours(tokens: int) -> Answer:
    model = JaxModel.load(open_pretrained(SMOLVLM, ImageOptions(split_images=False)), SMOLVLM)
    return lambda asked: [
        reply.text for reply in model.answer([Request(text, (image,), tokens) for text, image in asked])
    ]


def _transformers(tokens: int) -> Answer:
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def answer(asked: Sequence[tuple[str, Image.Image]]) -> list[str]:
        turns = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text, _ in asked
        ]
        texts = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(text=texts, images=[[image] for _, image in asked], padding=True, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), max_new_tokens=tokens, do_sample=False)
        return processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16)
    flags = parser.parse_args()
    asked, seconds, replies = grids(2 * flags.batch), {}, {}
    for name, answer in {
        "oddgrid": _ours(flags.tokens),
        "transformers": _transformers(flags.tokens),
    }.items():
        answer(asked[: flags.batch])
        began = time.perf_counter()
        replies[name] = answer(asked[flags.batch :])
        seconds[name] = time.perf_counter() - began
    speedup, same = seconds["transformers"] / seconds["oddgrid"], replies["oddgrid"] == replies["transformers"]
    print(json.dumps({"speedup": speedup, "same_replies": same, "seconds": seconds}, indent=1))


if __name__ == "__main__":
    main()
