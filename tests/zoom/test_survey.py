"""From labels to the search's tiles, and to a workdir that sweeps as it was taught."""

import collections
import json

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image, ImageDraw

from map_agent.agent.search.sweep import SweepSettings
from map_agent.building import build_benchmark
from map_agent.building.scene import Scene
from map_agent.building.splits import divide, read_places
from map_agent.cli import main
from map_agent.training import ZoomTask
from map_agent.uhr_micro import UhrMicroBenchmark, read_dataset
from oddgrid import UserError
from oddgrid.cli import evaluate as eval_command
from oddgrid.cli import train
from oddgrid.envs import play
from oddgrid.envs.playing import GREEDY
from oddgrid.evaluation import evaluate
from oddgrid.rollout import Outcome, Reply
from oddgrid.rollout.workers import Workers
from tests.helpers import ROOT, read_rows

SIDE, SPLITS = 1024, {"Train": 0.5, "Validation": 0.25, "Test": 0.25}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Eight scenes of four places. Each has white squares, some in a crowd, and none that a seam would cut."""
    folder, images, boxes = tmp_path_factory.mktemp("scenes"), [], []
    for number in range(8):
        random, image = np.random.default_rng(number), Image.new("RGB", (SIDE, SIDE), (0, 40 + number, 0))
        cells = {*map(tuple, random.integers(16, size=(4, 2)).tolist()), *((x, y) for x in range(3) for y in range(3))}
        for x, y in cells:
            box = [64 * x + 24, 64 * y + 24, 16, 16]
            ImageDraw.Draw(image).rectangle((*box[:2], box[0] + 15, box[1] + 15), "white")
            boxes.append({"id": len(boxes), "image_id": number, "category_id": 1, "bbox": box})
        image.save(folder / f"s{number}.png")
        images.append({"id": number, "file_name": f"s{number}.png", "width": SIDE, "height": SIDE})
    labels = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "tent"}]}
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "places.csv").write_text("Image;Place\n" + "".join(f"S{n}.png;camp {n % 4}\n" for n in range(8)))
    return folder


def build(folder, out, **options):
    options = {"max_share": 0.01, "tasks": ["GlobalCount"], "splits": SPLITS, "places": folder / "places.csv"} | options
    return build_benchmark(folder, folder / "labels.json", out, **options)


@pytest.fixture(scope="module")
def built(labelled, tmp_path_factory):
    build(labelled, out := tmp_path_factory.mktemp("built"))
    return out


class Seeing:
    batch_size = 8

    def __init__(self):
        self.settings, self.asked = {"name": "seeing"}, set()

    def input_pixels(self, size):
        return size[0] * size[1]

    def answer(self, requests):
        return [Reply(self._reply(one.prompt, one.images[0])) for one in requests]

    def _reply(self, prompt, image):
        self.asked.add((prompt, image.size))
        found = scipy.ndimage.find_objects(scipy.ndimage.label(np.asarray(image)[..., 0] > 200)[0])
        boxes = [[1000 * edge / image.width for edge in (x.start, y.start, x.stop, y.stop)] for y, x in found]
        return json.dumps([{"bbox_2d": box} for box in boxes]) if "bbox_2d" in prompt else str(len(found))


@pytest.mark.parametrize("answer", ["count", "boxes"])
def test_tiles_are_the_sweeps_own_calls_and_their_labels_are_what_the_pixels_show(built, tmp_path, answer):
    sweep = {"tile": 512, "tile_answer": answer}
    task = ZoomTask(data=str(built), agent="search", sweep=sweep, tiles=40)
    data, taught, tested = task.load(), Seeing(), Seeing()
    groups = [group for _, group in play(task, [(one, GREEDY) for one in data.train], taught, Workers())]
    assert np.mean([group.rewards for group in groups]) > (0.999 if answer == "count" else 0.9)
    assert all(task.accuracy(one, Outcome("", *task.demonstration(one))) > 0.9 for one in data.train)
    assert not any(task.accuracy(one, Outcome("", "I cannot tell.")) for one in data.train)
    assert 0 < sum(one.group == "empty" for one in data.train) <= len(data.train) / 2
    scenes = [collections.Counter(one.id.split()[0] for one in own) for own in (data.train, data.validation)]
    assert len(scenes[0]) == 4 and min(scenes[0].values()) >= 6 and not scenes[0].keys() & scenes[1].keys()

    for blind, score in ((False, 1), (True, 0)):
        benchmark = UhrMicroBenchmark(read_dataset(built), agent="search", sweep=SweepSettings(**sweep), blind=blind)
        assert evaluate(benchmark, tested, tmp_path / str(blind))["groups"]["Count/GlobalCount"]["score"] == score
    assert tested.asked <= taught.asked


def test_a_near_count_earns_more_than_a_far_one_on_either_side(built):
    task = ZoomTask(data=str(built), agent="search", sweep={"tile": 512, "tile_answer": "count"})
    example = next(one for one in task.load().train if one.target == "9")
    outcomes = [Outcome("", reply) for reply in ("9", "8", "10", "11.", "Some")]
    assert task.rewards(example, outcomes) == {"count": [1, 0.5, 0.5, 0.25, 0]}
    assert task.metrics(example, outcomes) == {"bias": 0.5, "error": 1}
    with pytest.raises(UserError, match="tent"):
        ZoomTask(data=str(built), agent="search", objects="tents").load()


def test_a_place_stays_in_one_split_and_a_bad_table_is_refused(labelled, tmp_path):
    for seed in range(3):
        build(labelled, tmp_path / str(seed), seed=seed)
        scenes = [[q.extras["Scene"] for q in read_dataset(tmp_path / str(seed), split).questions] for split in SPLITS]
        places = [{int(scene[1]) % 4 for scene in own} for own in scenes]
        assert sum(map(len, places)) == 4 and sum(map(len, scenes)) == 8
    for rows, cause in {"s9,a": "no labelled image", "s1,a\ns1.png,b": "another place", "s1,": "expected an"}.items():
        (tmp_path / "bad.csv").write_text(f"image,place\n{rows}\n")
        with pytest.raises(UserError, match=f"bad.csv.*{cause}"):
            build(labelled, tmp_path / "bad", places=tmp_path / "bad.csv")


def test_a_copy_shares_its_place_and_like_names_are_told_apart_by_their_folders(tmp_path):
    scenes = []
    for name, colour in {"a/1.png": 0, "b/1.png": 0, "c/1.png": 1, "d/1.png": 2}.items():
        (tmp_path / name).parent.mkdir()
        Image.new("L", (4, 4), colour).save(tmp_path / name)
        scenes.append(Scene(tmp_path / name, (4, 4), []))
    (tmp_path / "places.csv").write_text("image,place\nB/1.png,port\nc\\1,port\n")
    for seed in range(4):
        splits = divide(scenes, {"Train": 1, "Test": 1}, seed, read_places(tmp_path / "places.csv", scenes))
        assert {"".join(one.image.parent.name for _, one in own) for own in splits.values()} == {"ac", "d"}


def test_no_scene_takes_more_than_its_windows(labelled, tmp_path):
    build(labelled, tmp_path, window=256, max_windows=3, splits=None)
    windows = collections.defaultdict(set)
    for question in read_dataset(tmp_path).questions:
        windows[question.extras["Scene"]].add(question.extras["Window"])
    assert list(map(len, windows.values())) == [3] * 8


def test_a_lone_object_is_asked_about_before_a_crowds_outermost(labelled, tmp_path):
    labels = json.loads((labelled / "labels.json").read_text())
    labels["categories"].append({"id": 2, "name": "well"})
    labels["annotations"] += [{"id": -1 - n, "image_id": n, "category_id": 2, "bbox": [1, 1, 9, 9]} for n in range(8)]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    options = {"max_share": 0.01, "per_scene": 1, "tasks": ["BasicGrounding"]}
    build_benchmark(labelled, tmp_path / "labels.json", tmp_path / "out", **options)
    assert [q.text.split(".")[0] for q in read_dataset(tmp_path / "out").questions] == ["Locate the only well"] * 8


def test_the_teachers_crop_shows_the_target_and_the_controls_does_not(labelled, tmp_path):
    build(labelled, tmp_path, tasks=["ComplexGrounding"], per_scene=1)
    seen = {}
    for kind in ("auto", "wrong_crop", "place"):
        task = ZoomTask(data=str(tmp_path), agent="direct", hint=kind)
        hints = list(map(task.hint, task.load().train))
        seen[kind] = [image.getpixel((256, 256))[0] > 200 for hint in hints for image in hint.images]
    assert seen["auto"] and all(seen["auto"]) and not any(seen["wrong_crop"]) and not seen["place"]


@pytest.mark.slow
def test_a_workdir_sweeps_with_the_tiles_that_it_was_taught(labelled, built, tmp_path, capsys):
    keys = "warmup.steps=20 warmup.prompts=4 warmup.learning_rate=1e-2 warmup.validate_every=20 grpo.steps=0"
    keys += " grpo.prompts=4 grpo.replies=2 model.tiny.width=32 model.tiny.layers=1 model.tiny.vision_layers=1"
    keys += " task.agent=search task.sweep.tile=256 task.sweep.tile_answer=count task.validation_limit=4"
    flags = [f"--config.{key}" for key in [*keys.split(), f"task.data={built}"]]
    train.main([f"--config={ROOT}/configs/zoom_grpo.py:cpu", f"--workdir={tmp_path}/run", *flags])
    model = [f"--model={tmp_path}/run", "--keep_features"]
    eval_command.main(["--bench=uhr_micro", "--agent=search", *model, f"--out={tmp_path}/out"])
    main.main(["ask", f"{labelled}/s0.png", "How many tents are there?", *model, f"--out={tmp_path}/asked"])
    evaluated = [(row["trace"], 16) for row in read_rows(tmp_path / "out/samples.jsonl")]
    asked = json.loads((tmp_path / "asked/trace.json").read_text())["trace"]
    for trace, tiles in (*evaluated, (asked, 4)):  # `ask` leaves out the tiles that are of one colour.
        assert [turn["purpose"] for turn in trace] == ["count"] * tiles
