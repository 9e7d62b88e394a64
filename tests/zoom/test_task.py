"""The task's data and rewards, and the ways in which training to zoom is known to fail."""

import collections
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from map_agent.agent import ZoomSettings
from map_agent.building.roofs import write_roofs
from map_agent.imagery import Rect
from map_agent.training import ZoomTask, zoom_reward
from map_agent.uhr_micro import UhrMicroBenchmark, read_dataset
from oddgrid import UserError
from oddgrid.envs import grade
from oddgrid.evaluation import evaluate
from oddgrid.rollout import Reply, run_episodes
from tests.zoom.test_agent import box, converse

CELLS = {"action": "cell", "zooms": 2, "side": 32, "margin": 0}


class Seeing:
    """Zooms in on the darkest cell twice, and then tells the pattern from the pixels."""

    batch_size = 8

    def __init__(self):
        self.settings = {"name": "seeing"}

    def input_pixels(self, size):
        return size[0] * size[1]

    def answer(self, requests):
        return [Reply(self._reply(request.images)) for request in requests]

    def _reply(self, images):
        grey = np.asarray(images[-1].convert("L"), float)
        if len(images) < 3:
            row, column = divmod(grey.reshape(4, 8, 4, 8).mean(axis=(1, 3)).argmin(), 4)
            return f"Row {row + 1}, Column {column + 1}"
        down, across = (int((np.abs(np.diff(grey, axis=axis)) > 110).sum() > 90) for axis in (0, 1))
        return f"Answer: {'ABCD'[down + 2 * across]}"


class Saying(Seeing):
    def __init__(self, replies):
        self.replies = iter(replies)

    def _reply(self, _):
        return next(self.replies)


@pytest.fixture(scope="module")
def roofs(tmp_path_factory):
    write_roofs(folder := tmp_path_factory.mktemp("zoom") / "roofs", {"Train": 8, "Validation": 4, "Test": 24})
    return folder


def play(task, example, replies):
    return run_episodes([task.episode(example)], Saying(replies))[0]


def test_zooms_are_counted_and_earn_only_for_nearing_a_target(roofs):
    task = ZoomTask(data=str(roofs), zoom=CELLS)
    example = task.load().train[0]
    *zooms, answer = task.demonstration(example)
    far = "Row {}, Column {}".format(*(4 if int(zooms[0][place]) < 3 else 1 for place in (4, -1)))
    outcomes = [play(task, example, own) for own in ([*zooms, answer], [far, far, answer], [answer], [*zooms, "?"])]
    graded = grade(task, example, outcomes)
    rewards, parts = graded.rewards, graded.parts
    assert rewards.tolist() == [1.5, 1, 1, 0.5]
    assert parts["answer"].tolist() == [1, 1, 1, 0] and parts["zoom"].tolist() == [1, 0, 0, 1]
    assert task.metrics(example, outcomes) == {"zooms": 1.5, "on_target": pytest.approx(2 / 3)}
    assert task.metrics(example, outcomes[2:3]) == {"zooms": 0, "on_target": None}
    assert ZoomTask(data=str(roofs), zoom=CELLS, zoom_weight=0).rewards(example, outcomes).keys() == {"answer"}


def test_a_near_or_loose_zoom_earns_less_and_a_repeated_one_no_more():
    def earned(*replies, also=(), **settings):
        return zoom_reward(converse(replies, **settings)[0], [Rect(1480, 730, 1520, 770), *also])

    tight, loose, beside = box([355, 335, 395, 415]), box([200, 100, 600, 900]), box([400, 335, 440, 415])
    assert earned(tight) == pytest.approx(1) == earned(tight, tight) == earned(loose, tight)
    assert earned(box([0, 0, 1000, 1000])) == earned(box([470, 370, 480, 390])) == 0
    assert 0 < earned(loose) < 0.5 and 0 < earned(beside) < 0.5
    both, between = box([360, 350, 640, 650]), box([495, 490, 505, 510])
    pair = [earned(zoom, also=[Rect(2480, 1230, 2520, 1270)]) for zoom in (both, tight, between)]
    assert pair == pytest.approx([1, 0.5, 0])
    right, near, far = (earned(f"Row 2, Column {n}", action="cell", zooms=1) for n in (2, 3, 4))
    assert right == 1 > near > far


def test_swapped_crops_bring_a_model_that_uses_them_down_to_chance(roofs, tmp_path):
    def results(name, **options):
        benchmark = UhrMicroBenchmark(read_dataset(roofs, "Test"), agent="zoom", zoom=ZoomSettings(**CELLS), **options)
        evaluate(benchmark, Seeing(), tmp_path / name)
        rows = [json.loads(line) for line in (tmp_path / name / "samples.jsonl").read_text().splitlines()]
        return np.mean([row["score"] for row in rows]), json.loads((tmp_path / name / "results.json").read_text())

    (score, stored), (swapped, _) = results("plain"), results("swapped", swap_crops=True)
    assert score == 1 and swapped == 0.25
    assert stored["zooming"] == {"zooms": 2, "on_target": 1, "first_on_target": 1, "first_by_chance": 1 / 16}
    assert "data:image" in (tmp_path / "plain/report.html").read_text()


def test_letters_are_dealt_evenly_and_small_targets_are_the_hard_ones(roofs):
    examples = ZoomTask(data=str(roofs), zoom=CELLS).load().train
    assert collections.Counter(example.target[-1] for example in examples) == dict.fromkeys("ABCD", 2)
    areas = [one.answer.targets[0].area for one in sorted(examples, key=lambda one: one.difficulty)]
    assert areas == sorted(areas, reverse=True) and areas[0] > areas[-1]


def test_the_labels_do_not_reach_the_policy_and_a_test_split_is_not_read(roofs, tmp_path):
    copy = shutil.copytree(roofs, tmp_path / "copy")
    (copy / "Test/index.json").write_text("damaged")
    for path in copy.glob("Train/*/*/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"Answer": "D", "Targets": "[[0, 0, 9, 9]]"}))
    tasks = [ZoomTask(data=str(folder), zoom=CELLS) for folder in (roofs, copy)]
    first, second = (play(task, task.load().train[0], ["Row 2, Column 2", "Answer: A"]) for task in tasks)
    assert [turn.call for turn in first.turns] == [turn.call for turn in second.turns]
    (copy / "Train").rename(copy / "Other")
    with pytest.raises(UserError, match="a Test split is never trained on"):
        ZoomTask(data=str(copy)).load()


@pytest.mark.parametrize("keys", [{"agent": "direct"}, {"zoom": {"action": "box"}}, {"zoom": {"action": "cell"}}])
def test_demonstrations_on_windows_of_real_scenes_score_well_for_every_task(windows, keys):
    task, scores = ZoomTask(data=str(windows), **keys), collections.defaultdict(list)
    for example in task.load().train:
        scores[example.group].append(
            task.accuracy(example, outcome := play(task, example, task.demonstration(example)))
        )
        assert all(outcome.turns[-1].call.views[-1].frame.contains(one.centre) for one in example.answer.targets)
    assert len(scores) >= 10 and min(map(np.mean, scores.values())) > 0.8


def test_questions_with_too_many_boxes_are_left_out(windows, capsys):
    few, every = (ZoomTask(data=str(windows), max_boxes=limit).load().train for limit in (1, 0))
    assert f"{len(every) - len(few)} questions of the Train split are left out" in capsys.readouterr().out
    assert all("], [" not in one.target for one in few) and any("], [" in one.target for one in every)


def test_windows_show_their_scenes_pixels_and_labels_and_stay_in_its_split(windows, shared):
    splits = [read_dataset(windows, name).questions for name in ("Train", "Validation")]
    assert sorted(list({question.extras["Scene"] for question in own}) for own in splits) == [["P0706"], ["P1888"]]
    for question in (one for own in splits for one in own if one.task == "Grounding/ComplexGrounding"):
        scene, left, top, _ = question.image.removeprefix("Datasource/").split("_")
        corner, rows = np.array([int(left), int(top)]), (shared / f"aerial/dota/labelTxt/{scene}.txt").read_text()
        quads = np.array([row.split()[:8] for row in rows.splitlines()[2:]], float).reshape(-1, 4, 2) - corner
        assert json.loads(question.answer) in np.hstack([quads.min(axis=1), quads.max(axis=1)]).tolist()
        assert question.is_drawn
    whole = Image.open(shared / f"aerial/dota/images/{scene}.png").convert("RGB").crop((*corner, *corner + 512))
    assert Image.open(windows / question.image).tobytes() == whole.tobytes()
