"""Prepares NWPU VHR-10 and the Airbus aircraft sample for the runs in docs/results.md, split by place.

    python benchmarks/aerial.py AERIAL_FOLDER OUT

The folder has nwpu/ and airbus/, each with images/ and a COCO file, labels.json. OUT gets:

    airbus/    a built benchmark that asks how many airplanes a scene has
    nwpu/      a built benchmark that asks where an object is, and what it is
    crops/     NWPU's objects, cut out, as parquet files in TRL's layout
    closeups/  nwpu/'s questions of what an object is, each with its hint, to train a teacher on
"""

import argparse
import collections
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from map_agent.building.assembly import build_benchmark
from map_agent.building.labels import read_scenes
from map_agent.building.scene import Annotation, Scene
from map_agent.imagery import Raster, Rect, View
from map_agent.training.task import ZoomTask
from oddgrid.envs import Example
from oddgrid.io import files
from oddgrid.io.images import encode_png
from oddgrid.vlm.messages import as_messages

# Scenes that show, or may show, one airport, by the start of their names. This grouping is model-labelled.
_AIRPORTS = ["0747 135f", "1192 2932", "1221 3463", "140d 27cd 1443", "34ae 3da0", "42f3 48ef", "0263 3e32"]
_AIRPORTS += ["03f8 0641 2314", "2229 2245"]
_CROPS = {"train": 24, "validation": 6, "test": 20}  # Of each class, at most.
_CLOSEUPS = {"train": 240, "validation": 16}
_SIDE, _CONTEXT = 256, 1.5


def airport(image: Path) -> str:
    return next((group for group in _AIRPORTS if image.stem[:4] in group.split()), image.stem)


def neighbourhood(image: Path) -> str:
    """NWPU's neighbouring numbers often show one place, so each ten in a row count as one."""
    return str((int(image.stem) - 1) // 10)


def build(source: Path, out: Path, place: Callable[[Path], str], tasks: list[str], shares: dict[str, float]) -> None:
    places = out.with_name(f"{out.name}_places.json")
    files.write_json(places, [{"image": image.name, "place": place(image)} for image in source.glob("images/*")])
    images, labels = source / "images", source / "labels.json"
    print(build_benchmark(images, labels, out, max_share=0.03, places=places, tasks=tasks, splits=shares)["questions"])


def crop(scene: Scene, one: Annotation) -> bytes:
    side = _CONTEXT * max(one.box.width, one.box.height)
    frame = Rect.centred(one.box.centre, side, side).outward()
    return encode_png(Raster(scene.image).draw(View("crop", frame, (_SIDE, _SIDE))))


def write_crops(nwpu: Path, out: Path) -> None:
    """Of every ten places, three are for the test and one is for validation. Scenes take turns within a class."""
    scenes, random = read_scenes(nwpu / "images", nwpu / "labels.json"), np.random.default_rng(0)
    classes = sorted({name for scene in scenes for name in scene.classes})
    prompt = [{"role": "user", "content": f"What does this aerial photo show? Choose one of: {', '.join(classes)}."}]
    splits = {2: "test", 5: "test", 9: "test", 6: "validation"}
    pools = collections.defaultdict(list)
    for scene in (scenes[index] for index in random.permutation(len(scenes))):
        for name, own in scene.classes.items():
            split = splits.get(int(neighbourhood(scene.image)) % 10, "train")
            pools[split, name].append([(scene, own[n]) for n in random.permutation(len(own)) if not own[n].doubtful])
    out.mkdir(parents=True)
    for split, most in _CROPS.items():
        rows = []
        for name in classes:
            in_turn = filter(None, itertools.chain(*itertools.zip_longest(*pools[split, name])))
            for scene, one in itertools.islice(in_turn, most):
                image = {"bytes": crop(scene, one), "path": ""}
                rows.append({"prompt": prompt, "image": image, "answer": name, "scene": scene.image.stem})
        features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
        table = pyarrow.Table.from_pylist([rows[index] for index in random.permutation(len(rows))], metadata=features)
        pyarrow.parquet.write_table(table, out / f"{split}.parquet")
        print(split, dict(collections.Counter(row["answer"] for row in rows)))


def write_closeups(built: Path, out: Path) -> None:
    task = ZoomTask(data=str(built), tasks="Classification", zoom={"action": "cell", "zooms": 0}, hint="crop")
    data, random = task.load(), np.random.default_rng(0)

    def row(name: str, example: Example) -> dict[str, object]:
        hint, (message,) = task.hint(example), as_messages(example.prompt, 1)
        paths = [f"{name}-overview.png", f"{name}-closeup.png"]
        for path, image in zip(paths, [example.images[0](), *hint.images], strict=True):
            image.save(out / path)
        turns = {"user": f"<image>{message.parts[-1]}\n<image>{hint.text}", "assistant": example.target}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()], "images": paths}

    out.mkdir(parents=True)
    for (split, count), examples in zip(_CLOSEUPS.items(), (data.train, data.validation), strict=True):
        rows = [row(f"{split}-{n}", examples[n]) for n in random.permutation(len(examples))[:count]]
        files.write_json(out / f"{split}.json", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("aerial", type=Path)
    parser.add_argument("out", type=Path)
    flags = parser.parse_args()
    shares = {"Train": 0.55, "Validation": 0.12, "Test": 0.33}
    build(flags.aerial / "airbus", flags.out / "airbus", airport, ["GlobalCount"], shares)
    shares = {"Train": 0.69, "Validation": 0.09, "Test": 0.22}
    tasks = ["BasicGrounding", "ComplexGrounding", "Classification"]
    build(flags.aerial / "nwpu", flags.out / "nwpu", neighbourhood, tasks, shares)
    write_crops(flags.aerial / "nwpu", flags.out / "crops")
    write_closeups(flags.out / "nwpu", flags.out / "closeups")


if __name__ == "__main__":
    main()
