"""Cuts labelled objects out of DOTA scenes, as two parquet files in TRL's layout that share no scene.

    python benchmarks/dota_crops.py DOTA_FOLDER OUT

The folder has images/ and labelTxt/. docs/results.md has the runs that were made on these files.
"""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from map_agent.building.labels import read_scenes
from map_agent.imagery import Raster, Rect, View
from oddgrid.io.images import encode_png

WORDS = {"small vehicle": "car", "large vehicle": "truck", "ship": "boat", "harbor": "pier"}
_TEST_SCENES = ("P0002", "P0010", "P0020", "P0021", "P1888")
_EACH_CLASS = {"train": 48, "test": 40}  # At most.
_SIDE, _CONTEXT = 128, 1.6
_PROMPT = [{"role": "user", "content": "Seen from above, is this a car, a truck, a boat or a pier? One word."}]


def crop(raster: Raster, box: Rect) -> Image.Image:
    side = _CONTEXT * max(box.width, box.height)
    return raster.draw(View("crop", Rect.centred(box.centre, side, side).outward(), (_SIDE, _SIDE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dota", type=Path)
    parser.add_argument("out", type=Path)
    flags, random, pools = parser.parse_args(), np.random.default_rng(0), collections.defaultdict(list)
    for scene in read_scenes(flags.dota / "images", flags.dota / "labelTxt"):
        raster, split = Raster(scene.image), "test" if scene.image.stem in _TEST_SCENES else "train"
        for one in scene.annotations:
            if one.name in WORDS and not one.doubtful:
                pools[split, WORDS[one.name]].append((raster, one.box))
    flags.out.mkdir(parents=True)
    for split, most in _EACH_CLASS.items():
        rows = []
        for word in WORDS.values():
            for index in random.permutation(len(pools[split, word]))[:most]:
                raster, box = pools[split, word][index]
                image = {"bytes": encode_png(crop(raster, box)), "path": ""}
                rows.append({"prompt": _PROMPT, "image": image, "answer": word, "scene": raster.path.stem})
        features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
        table = pyarrow.Table.from_pylist([rows[index] for index in random.permutation(len(rows))], metadata=features)
        pyarrow.parquet.write_table(table, flags.out / f"{split}.parquet")
        print(split, dict(collections.Counter(row["answer"] for row in rows)))


if __name__ == "__main__":
    main()
