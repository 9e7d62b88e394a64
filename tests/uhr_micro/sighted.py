"""A model that answers truthfully from the pixels it is shown, and cannot make out what is too small."""

import json
import re

import numpy as np
import scipy.ndimage
from PIL import Image, ImageDraw

from oddgrid.rollout import Reply

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
RETINA = 1024  # It shrinks larger pictures to this side...
LEGIBLE = 8  # ...and then sees anything smaller than this as a speck of no colour or extent.


def paint(size, squares):
    image = Image.new("RGB", size, (90, 90, 90))
    for color, (left, top, right, bottom) in squares:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), COLORS[color])
    return image


def blobs(image):
    """The colour, or None for a speck, and the box from 0 to 1000, of everything that is not grey."""
    scale = min(RETINA / max(image.size), 1)
    pixels = np.asarray(image.resize((round(image.width * scale), round(image.height * scale)), Image.BOX), np.int16)
    height, width, _ = pixels.shape
    for rows, columns in scipy.ndimage.find_objects(scipy.ndimage.label(np.ptp(pixels, axis=2) > 127)[0]):
        centre = pixels[(rows.start + rows.stop) // 2, (columns.start + columns.stop) // 2]
        color = min(COLORS, key=lambda name: np.abs(centre - COLORS[name]).sum())
        legible = max(rows.stop - rows.start, columns.stop - columns.start) >= LEGIBLE
        box = [columns.start / width, rows.start / height, columns.stop / width, rows.stop / height]
        yield color if legible else None, [1000 * value for value in box]


class Sighted:
    batch_size = 4

    def __init__(self, dies_after=None):
        self.settings, self.calls, self.dies_after = {"name": "sighted"}, 0, dies_after

    def input_pixels(self, size):
        return round(size[0] * size[1] * min(RETINA / max(size), 1) ** 2)

    def answer(self, requests):
        self.calls += len(requests)
        if self.dies_after is not None and self.calls > self.dies_after:
            raise KeyboardInterrupt
        return [Reply(self._reply(request.prompt, list(blobs(request.images[0])))) for request in requests]

    def _reply(self, prompt, seen):
        prompt = prompt if isinstance(prompt, str) else prompt[-1].text
        if "Do not answer it yet" in prompt:
            most = int(re.search(r"(\d) points", prompt)[1])
            return json.dumps([[(box[0] + box[2]) / 2, (box[1] + box[3]) / 2] for _, box in seen][:most])
        if prompt.startswith("Evidence"):
            return self._compose(prompt)
        if "Do not answer the question" in prompt:
            return '{"decision": "stop"}'
        legible = [(color, box) for color, box in seen if color]
        if options := dict(re.findall(r"^([A-D])\. (\w+)", prompt, re.MULTILINE)):
            at = re.search(r"pictured at \[([\d.]+), ([\d.]+)\]", prompt)
            x, y = map(float, at.groups()) if at else (500, 500)
            color, _ = min(legible, key=lambda blob: abs(blob[1][0] - x) + abs(blob[1][1] - y), default=(None, None))
            return next((letter for letter, name in options.items() if name == color), "A")
        boxes = [box for color, box in legible if f"{color} square" in prompt]
        if re.search("How many|Count|difference", prompt):
            return str(len(boxes))
        return json.dumps(boxes if re.search("Find all|Detect every", prompt) else boxes[0]) if boxes else "null"

    def _compose(self, prompt):
        answers = [json.loads(line).get("answer", "") for line in prompt.splitlines() if line.startswith("{")]
        shapes = [json.loads(answer) for answer in answers if answer.startswith("[")]
        if "Find all" in prompt:
            return f"Final answer: {list({tuple(np.round(box)): box for own in shapes for box in own}.values())}"
        return f"Final answer: {shapes[0] if shapes else sum(int(answer) for answer in answers if answer.isdigit())}"
