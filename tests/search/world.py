"""Drawn scenes with their labels, and a model that answers the search's calls from the pixels that it is sent."""

import base64
import io
import json
import re
from typing import NamedTuple

import numpy as np
import rasterio
import scipy.ndimage
import shapely
from PIL import Image

from map_agent.agent.search import tiles
from map_agent.imagery import Rect
from oddgrid.rollout import Reply
from tests.endpoint import reply
from tests.helpers import write_geotiff

COLOURS = {"red": (255, 0, 0), "yellow": (255, 255, 0), "blue": (0, 0, 255), "green": (0, 255, 0)}
KINDS = {"car": ("red", "yellow"), "helicopter": ("blue",), "truck": ("green",)}
NAMES = {"car": "car|coche|汽车", "helicopter": "helicopter", "truck": "truck"}

# On the central meridian of their UTM zone, where grid north is true north and a metre of the grid is 1 / 0.9996 m.
_ORIGIN = rasterio.Affine.translation(499_500, 3_725_000)
TRANSFORMS = {
    "north-up": _ORIGIN @ rasterio.Affine.scale(0.5, -0.5),
    "south-up": _ORIGIN @ rasterio.Affine.scale(0.5, 0.5),
    "rotated": _ORIGIN @ rasterio.Affine.rotation(37) @ rasterio.Affine.scale(0.5, -0.5),
}


class Thing(NamedTuple):
    colour: str
    box: Rect


def scatter(seed, size, tile=512):
    """Cars on the tiles' seams and corners, on the image's own, in a crowd and apart; trucks; and one helicopter."""
    random, things = np.random.default_rng(seed), []

    def put(colour, x, y, width, height):
        left, top = (
            int(np.clip(at - own / 2, 0, most - own)) for at, own, most in ((x, width, size[0]), (y, height, size[1]))
        )
        box = Rect(left, top, left + width, top + height)
        if not any(box.grown(3).clip(other.box).area for other in things):
            things.append(Thing(colour, box))

    def put_car(x, y):
        put(random.choice(KINDS["car"]), x, y, *random.permutation([random.integers(18, 30), 12]).tolist())

    put("blue", *random.uniform(0.4, 0.6, 2) * size, 60, 60)
    x, y = random.uniform(0.1, 0.6, 2) * size
    for row, column in np.ndindex(4, 7):
        put("red", x + 16 * column, y + 28 * row, 12, 24)
    for frame in tiles.overlapping(shapely.box(0, 0, *size), tile, size):
        put_car(*np.add(frame[2:], random.integers(-9, 10, 2)))
        put_car(frame.left + random.integers(-9, 10), random.uniform(frame.top, frame.bottom))
        put_car(random.uniform(frame.left, frame.right), frame.top + random.integers(-9, 10))
        put_car(*random.uniform(0, 1, 2) * size)
    for length in (40, 55, 70, 130, 160):  # The last two are longer than the tiles' overlap.
        put("green", *random.uniform(0, 1, 2) * size, length, 20)
    return things


def paint(things, size):
    pixels = np.full((size[1], size[0], 3), 90, np.uint8)
    for colour, (left, top, right, bottom) in things:
        pixels[top:bottom, left:right] = COLOURS[colour]
    return pixels


def write_scene(path, things, size, transform="north-up"):
    return str(write_geotiff(path, np.moveaxis(paint(things, size), 2, 0), transform=TRANSFORMS[transform]))


def boxes_of(things, kind):
    return [thing.box for thing in things if thing.colour in KINDS[kind]]


class Seeing:
    """It moves each edge by up to `jitter` pixels, misses a share of what it sees, and plans from a script."""

    batch_size, in_pixels = 8, False

    def __init__(self, jitter=0.0, misses=0.0, gives_boxes=True, most_boxes=None, plans=None, dies_after=None):
        self.jitter, self.misses, self.gives_boxes, self.most_boxes = jitter, misses, gives_boxes, most_boxes
        self.plans, self.dies_after = plans or {}, dies_after
        self.settings, self.prompts, self._random = {"name": "seeing"}, [], np.random.default_rng(0)

    def input_pixels(self, size):
        return size[0] * size[1]

    def answer(self, requests):
        return [Reply(text, finish_reason=reason) for text, reason in (self._say(r.prompt, r.images) for r in requests)]

    def __call__(self, body):
        """As the `usual` response of a loopback endpoint."""
        content = body["messages"][-1]["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        return reply(*self._say(parts[-1]["text"], images))

    def _say(self, prompt, images):
        if len(self.prompts) == self.dies_after:
            raise KeyboardInterrupt
        self.prompts.append(prompt)
        if not images:
            plan = self.plans[json.loads(prompt.rpartition("JSON string: ")[2])]
            return plan if isinstance(plan, str) else json.dumps(plan), "stop"
        pixels = np.asarray(images[0].convert("RGB"))
        if attribute := re.search(r"true of it: (\w+)", prompt):
            return "Yes." if _is(pixels[len(pixels) // 2, pixels.shape[1] // 2], attribute[1]) else "No.", "stop"
        colours = [colour for kind in KINDS if re.search(f"photo: .*({NAMES[kind]})", prompt) for colour in KINDS[kind]]
        spans = [
            span for own in colours for span in scipy.ndimage.find_objects(scipy.ndimage.label(_is(pixels, own))[0])
        ]
        boxes = np.array([[xs.start, ys.start, xs.stop, ys.stop] for ys, xs in spans], float).reshape(-1, 4)
        if not (self.gives_boxes and "bbox_2d" in prompt):
            return str(len(boxes)), "stop"
        boxes = boxes[self._random.random(len(boxes)) >= self.misses]
        boxes += self._random.uniform(-self.jitter, self.jitter, boxes.shape)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 0.5)
        units = np.clip(1000 * boxes / (images[0].size * 2), 0, 1000).round(2).tolist()
        units = boxes.tolist() if self.in_pixels else units
        listed = [{"bbox_2d": box, "label": "it"} for box in units if box[0] < box[2] and box[1] < box[3]]
        if self.most_boxes and len(listed) > self.most_boxes:
            return json.dumps(listed[: self.most_boxes])[:-9], "length"
        return f"```json\n{json.dumps(listed)}\n```", "stop"


def _is(pixels, colour):
    """Nearer to it than to the grey ground, in every channel."""
    wanted = np.array(COLOURS[colour]) > 0
    return ((pixels > np.where(wanted, 172, 45)) == wanted).all(axis=-1)
