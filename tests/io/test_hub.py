"""Both datasets from a hub on loopback, packed in each way that the hub's limits lead to."""

import io
import json
import tarfile
import zipfile

import pytest

from map_agent.uhr_micro import read_dataset
from map_agent.uhr_micro.builder import load_dataset
from oddgrid import UserError
from oddgrid.bench import Generated, Released, write_released
from oddgrid.io.images import encode_png
from tests.helpers import noise_image, parquet, write_icons


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(contents):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in contents.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("packing", ["loose", "subfolders", "one zip", "bare tar", "parquet"])
def test_oddgrid_in_any_packing_and_only_the_split_that_is_asked_for(hub, tmp_path, packing):
    made = Generated("small", icons=write_icons(tmp_path / "icons"), counts={"test": 3})
    write_released(made, "test", tmp_path / "made")
    index = {"test_data.json": (tmp_path / "made/test_data.json").read_bytes()}
    images = {path.name: path.read_bytes() for path in (tmp_path / "made/test_data/image").iterdir()}
    loose = index | {f"test_data/image/{name}": data for name, data in images.items()}
    rows = [
        {key: row[key] for key in ("id", "answer", "grid_size", "odd_type")}
        | {"image": {"bytes": images[row["image"]]}}
        for row in json.loads(index["test_data.json"])
    ]
    hub.files = {"README.md": b"", "train_data.zip": b"large"} | {
        "loose": loose,
        "subfolders": index | {f"test_data/image/{n}/{name}": images[name] for n, name in enumerate(images)},
        "one zip": {"OddGridBench.zip": zipped({f"OddGridBench/{name}": data for name, data in loose.items()})},
        "bare tar": index | {"test_data.tar.gz": tarred(images)},
        "parquet": {"data/test-00000-of-00001.parquet": parquet(rows)},
    }[packing]
    expected = Released(str(tmp_path / "made"))
    source = Released("hub")
    assert [record.answer for record in source.records("test")] == [one.answer for one in expected.records("test")]
    assert source.image("test", 2) == expected.image("test", 2) and "train_data.zip" not in hub.fetched
    assert source.is_released_test() and not expected.is_released_test()


@pytest.mark.parametrize("packing", ["archives", "parquet"])
def test_uhr_micro_in_any_packing_from_the_hub_or_a_folder(hub, tmp_path, packing):
    png, task, asked = encode_png(noise_image(40, 30)), "Count/GlobalCount", {"Question": "How many?", "Answer": "3"}
    index = {"pairs": [{"image": "Datasource/a.png", "qa": f"Test/{task}/1.json"}]}
    questions = {f"{task}/1.json": json.dumps(asked), "index.json": json.dumps(index)}
    hub.files = {
        "archives": {"Test.zip": zipped(questions), "images-01.tar.gz": tarred({"Datasource/a.png": png})},
        "parquet": {"test-0.parquet": parquet([asked | {"task_key": task, "image": {"bytes": png, "path": "a.png"}}])},
    }[packing]
    (tmp_path / "own").mkdir()
    for name, data in hub.files.items():
        (tmp_path / "own" / name).write_bytes(data)
    fetched, own = load_dataset("hub", "test", data_dir=str(tmp_path / "tfds")), read_dataset(tmp_path / "own")
    for dataset in (fetched, own):
        assert [(q.task, q.answer, q.size) for q in dataset.questions] == [(task, "3", (40, 30))]
    assert fetched.is_released_test and not own.is_released_test


@pytest.mark.parametrize("names", [["scans.h5"], ["Test.jsonl", "images.tar.gz.aa", "images.tar.gz.ab"]])
def test_nothing_is_downloaded_from_a_layout_that_cannot_be_read(hub, tmp_path, names):
    hub.files = dict.fromkeys(names, b"large")
    with pytest.raises(UserError, match=f"nothing was downloaded.*{names[-1]}"):
        load_dataset("hub", "test", data_dir=str(tmp_path))
    assert not hub.fetched


@pytest.mark.parametrize(
    ("data", "message"),
    [(zipped({"../a": "x"}), "lies outside the archive"), (zipped({"a": "x"})[:-9], "cut short")],
    ids=lambda value: "archive" if isinstance(value, bytes) else None,  # Its bytes hold the time.
)
def test_a_bad_archive_is_named(tmp_path, data, message):
    (tmp_path / "test.zip").write_bytes(data)
    with pytest.raises(UserError, match=rf"test\.zip: .*{message}"):
        Released(str(tmp_path)).check("test")
