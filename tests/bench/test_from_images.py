"""Sets of pictures, and sequences. Each picture is one flat colour, by which it is recognised."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from oddgrid import UserError
from oddgrid.bench import FromImages, Generated, OddGridBenchmark, OddGridTask, Released, write_released
from oddgrid.cli import tools
from oddgrid.envs import grade
from oddgrid.io.image_file import decode_image
from oddgrid.rollout import Outcome
from tests.helpers import write_icons

SMALL = {"grid": (2, 3), "side": (16, 16)}


def write_pictures(root, folders, count=120):
    """Red tells the folder, and green the file."""
    for red, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for green in range(count):
            Image.new("RGB", (12, 12), (red, green, 0)).save(root / folder / f"{green}.PNG")
    return root


def shown(source, split, index):
    """The record, and the red and green at the middle of each cell."""
    record, png = source.sample(split, index)
    image, (x, y, side, _) = decode_image(png), record.box
    cells = np.array(list(np.ndindex(record.grid))) + 1 - record.answer
    return record, [image.getpixel((x + side // 2 + 26 * c, y + side // 2 + 26 * r))[:2] for r, c in cells]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures") / "my digits", ["1", "3", "7", "8"])


def test_one_cell_is_of_another_class_and_no_picture_is_in_two_cells_or_splits(digits):
    source, seen = FromImages(digits, 30, ranges=SMALL), {}
    for split in ("train", "test"):
        for index in range(30):
            record, cells = shown(source, split, index)
            assert len(set(cells)) == len(cells)
            assert record.pictures == tuple(f"{'1378'[red]}/{green}.PNG" for red, green in cells)
            assert all(seen.setdefault(cell, split) == split for cell in cells)
            odd = cells.pop((record.answer[0] - 1) * record.grid[1] + record.answer[1] - 1)
            assert {"1378"[red] for red, _ in cells} == {record.category} != {"1378"[odd[0]]}
    again, other = FromImages(digits, 30, ranges=SMALL), FromImages(digits, 30, ranges=SMALL, seed=1)
    assert source.sample("test", 3) == again.sample("test", 3) != other.sample("test", 3)


def test_only_the_named_pairs_meet(digits):
    source = FromImages(digits, 40, pairs=[("3", "8"), ("1", "7")], ranges=SMALL)
    records = [source.sample("train", index)[0] for index in range(40)]
    assert {record.category + record.icon for record in records} == {"38", "83", "17", "71"}


@pytest.mark.parametrize(
    ("good", "defective", "masks"),
    [
        ("train/good", "test/scratch", "ground_truth/scratch"),
        ("Data/Images/Normal", "Data/Images/Anomaly", "Data/Masks/Anomaly"),
    ],
)
def test_one_defective_part_among_good_ones_of_its_product_and_never_a_mask(tmp_path, good, defective, masks):
    write_pictures(
        tmp_path, [f"{product}/{kind}" for product in ("nut", "tile") for kind in (good, defective, masks)], 30
    )
    for root, products in {tmp_path: {"nut", "tile"}, tmp_path / "nut": {"nut"}}.items():
        samples = [shown(FromImages(root, 8, ranges=SMALL), "train", index) for index in range(8)]
        assert {record.category for record, _ in samples} == products
        for record, cells in samples:
            first = 3 * (record.category == "tile")
            assert sorted(red for red, _ in cells) == [first] * (len(cells) - 1) + [first + 1]


def test_a_copy_counts_once_and_a_picture_with_two_labels_is_left_out(tmp_path, capsys):
    root = write_pictures(tmp_path, ["a", "b"], 20)
    for green in range(20):
        shutil.copy(root / f"a/{green}.PNG", root / (f"a/copy{green}.png" if green >= 3 else f"b/stray{green}.png"))
    source = FromImages(root, 20, ranges={"grid": (2, 2), "side": (16, 16)})
    assert "3 picture(s)" in capsys.readouterr().err
    for index in range(20):
        cells = shown(source, "train", index)[1]
        assert len(set(cells)) == 4 and not set(cells) & {(0, 0), (0, 1), (0, 2)}


@pytest.mark.parametrize(
    ("folders", "options", "cause"),
    [
        (["only"], {}, "two or more classes"),
        (["train/cat", "test/cat"], {}, "two or more classes"),
        (["train/cat", "test/cat", "extra/cat"], {}, "two or more classes"),
        (["cat", "dog"], {}, "does not have 24 pictures"),
        (["cat", "dog"], {"pairs": [("cat", "dogs")]}, "Did you mean 'dog'"),
        (["cat", "dog"], {"pairs": [("cat", "cat")]}, "with itself"),
        (["cat", "dog"], {"ranges": {"color": (5, 6)}}, "color is for icons"),
        (["cat", "dog"], {"layout": "sequense"}, "Did you mean 'sequence'"),
    ],
)
def test_what_cannot_make_a_set_is_refused(tmp_path, folders, options, cause):
    with pytest.raises(UserError, match=cause):
        FromImages(write_pictures(tmp_path, folders, 5), 1, **options).check("test")


def test_a_sequence_is_shown_as_separate_images_and_answered_by_number(digits, tmp_path):
    for split in ("train", "val", "test"):
        tools.main(
            [
                "generate",
                f"--from_images={digits}",
                "--layout=sequence",
                f"--out={tmp_path}",
                f"--split={split}",
                "--count=4",
                "--range=grid=3,4",
                "--range=side=16,16",
            ]
        )
    task = OddGridTask(data=str(tmp_path))
    for example in task.load().train:
        images, number = [load() for load in example.images], example.answer.answer[1]
        assert example.image_sizes == tuple(image.size for image in images) == ((16, 16),) * example.answer.grid[1]
        reds = [image.getpixel((8, 8))[0] for image in images]
        assert reds.count(reds[number - 1]) == 1 and len(set(reds)) == 2
        assert example.target == f"\\boxed{{Image {number}}}" and "Row" not in str(example.prompt)
        assert [task.accuracy(example, Outcome("", reply)) for reply in task.legal_replies(example)] == [
            red == reds[number - 1] for red in reds
        ]
        assert grade(task, example, [Outcome("", example.target)]).rewards == pytest.approx(1)

    benchmark, record = OddGridBenchmark(Released(str(tmp_path))), Released(str(tmp_path)).records("test")[0]
    replies = {
        "\\boxed{%d}": 1,
        "So \\boxed{ image %d }.": 1,
        "\\boxed{1%d}": 0,
        "\\boxed{9} or \\boxed{%d}": 0,
        "%d": 0,
    }
    for reply, score in replies.items():
        graded = grade(benchmark.env, benchmark.example(record.id), [Outcome(record.id, reply % record.answer[1])])
        assert benchmark.score(graded)["score"] == score


def test_in_a_sequence_of_icons_only_the_odd_image_differs(tmp_path):
    source = Generated("small", icons=str(write_icons(tmp_path / "icons")), counts={"test": 14}, layout="sequence")
    write_released(source, "test", tmp_path / "out")
    for stored in json.loads((tmp_path / "out/test_data.json").read_text()):
        row = np.asarray(Image.open(tmp_path / "out/test_data/image" / stored["image"]))
        items = [item.tobytes() for item in np.hsplit(row, stored["grid_size"][1])]
        odd = items.pop(stored["answer_position"]["col"] - 1)
        assert stored["layout"] == "sequence" and len(set(items)) == 1 and odd not in items
