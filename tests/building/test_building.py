import collections
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from map_agent.agent import Situation, read_contract
from map_agent.agent.wording import COORDINATES, coordinates
from map_agent.building import build_benchmark
from map_agent.building.labels import read_scenes
from map_agent.cli import main
from map_agent.imagery import Rect
from map_agent.questions.tasks import Kind
from map_agent.uhr_micro import TASKS, Frame, UhrMicroBenchmark, judge, read_dataset
from oddgrid import UserError
from oddgrid.evaluation import score_predictions
from oddgrid.reading import read_options

BOXES = [("cargo truck", (100, 50, 140, 70)), ("van", (300, 200, 310, 230))]


@pytest.fixture(scope="module")
def dota(shared, tmp_path_factory):
    out, folder = tmp_path_factory.mktemp("dota"), shared / "aerial" / "dota"
    build_benchmark(folder / "images", folder / "labelTxt", out, max_share=1e-3, per_scene=6)
    return read_dataset(out), {scene.image.stem: scene for scene in read_scenes(folder / "images", folder / "labelTxt")}


def test_the_true_answers_score_100_and_a_blind_guess_chance(dota, tmp_path):
    dataset, _ = dota
    (tmp_path / "p.json").write_text(json.dumps([{"id": q.id, "response": q.answer} for q in dataset.questions]))
    benchmark = UhrMicroBenchmark(dataset, agent="direct", protocol="absolute_source")
    results = score_predictions(benchmark, tmp_path / "p.json", tmp_path / "out")
    assert len(results["groups"]) == 14
    assert all(own["score"] == pytest.approx(1) for own in results["groups"].values())
    for task in (task for task in results["groups"] if TASKS[task] is Kind.CHOICE):
        own = [question for question in dataset.questions if question.task == task]
        options = {question.id: read_options(question.text) for question in own}
        for letter in "ABCD":
            right = sum(judge(task, q.answer, letter, Frame(q.size)).scores["iou_0.3"] for q in own)
            assert abs(right - sum(1 / len(one) for one in options.values() if letter in one)) < 2
        if task.startswith("Understanding"):  # Not even one that knows which class is most often right.
            prior = collections.Counter(options[q.id][q.answer] for q in own)
            right = sum(
                max(sorted(options[q.id].values()), key=prior.__getitem__) == options[q.id][q.answer] for q in own
            )
            assert right == pytest.approx(sum(1 / len(one) for one in options.values()))


def test_answers_agree_with_the_labels_and_targets_are_small(dota):
    dataset, scenes = dota
    for question in dataset.questions:
        assert question.extras["TargetShare"] < 1e-3
        own = scenes[question.extras["Scene"]].classes.get(question.extras["Class"], [])
        places = [coordinates(match[0]) for match in COORDINATES.finditer(question.text)]
        if question.task.startswith("Count") and places:
            counts = [sum(Rect(*place).contains(annotation.box.centre) for annotation in own) for place in places]
            assert int(question.answer) == abs(counts[0] - sum(counts[1:]))
        if question.task == "Grounding/ComplexGrounding":
            nearest = min(own, key=lambda annotation: np.hypot(*np.subtract(annotation.box.centre, places[0])))
            assert json.loads(question.answer) == pytest.approx(nearest.box, abs=0.01)


def test_the_agent_reads_the_builders_wording_as_meant(dota):
    found = collections.defaultdict(set)
    for question in dota[0].questions:
        contract = read_contract(question.text, question.size)
        found[contract.situation].add(question.task.partition("/")[2])
        assert contract.answer.name == TASKS[question.task].name
    assert found == {
        Situation.SCENE: {"GlobalDetection", "GlobalCount"},
        Situation.REGION: {"RegionDetection", "RegionCount"},
        Situation.PLACE: {"MultiConditionRetrieval", "ConditionalCount"},
        Situation.OTHER: {"BasicGrounding", "ComplexGrounding"},
        Situation.TARGET: {"Classification", "Fine-grainedRecognition"},
        Situation.DIFFERENCE: {"CrossRegionCompare"},
        Situation.DIRECTION: {"RelationshipRecognition"},
        Situation.LAYOUT: {"distributionUnderstanding", "NearestFarthest"},
    }


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(3):
        Image.new("RGB", (400, 250), (number, 0, 0)).save(tmp_path / "images" / f"Scene{number}.PNG")
    return tmp_path / "images"


def write_labels(folder, format):
    folder.mkdir()
    if format == "dota":
        lines = [
            "imagesource:x",
            "gsd:null",
            *(f"{x} {y} {r} {y} {r} {b} {x} {b} {name.replace(' ', '-')} 0" for name, (x, y, r, b) in BOXES),
        ]
    elif format == "yolo":
        (folder / "classes.txt").write_text("Cargo_Truck\nvan\n")
        lines = [
            f"{n} {(x + r) / 800} {(y + b) / 500} {(r - x) / 400} {(b - y) / 250}"
            for n, (_, (x, y, r, b)) in enumerate(BOXES)
        ]
    elif format == "coco":
        stored = {
            "images": [{"id": n, "file_name": f"x\\scene{n}.png"} for n in range(3)],
            "categories": [{"id": n + 5, "name": name} for n, (name, _) in enumerate(BOXES)],
            "annotations": [
                {"image_id": i, "category_id": n + 5, "bbox": [x, y, r - x, b - y]}
                for i in range(3)
                for n, (_, (x, y, r, b)) in enumerate(BOXES)
            ],
        }
    else:
        (folder / "xview_class_labels.txt").write_text("24:Cargo Truck\n18:Van\n")
        rows = [
            {"image_id": f"scene{i}.tif", "type_id": n, "bounds_imcoords": ",".join(map(str, box))}
            for i in range(3)
            for n, (_, box) in zip((24, 18), BOXES, strict=True)
        ]
        stored = {"features": [{"properties": row} for row in rows]}
    if format in ("coco", "xview"):
        (folder / "all.json").write_text("\ufeff" + json.dumps(stored))
        return folder / "all.json"
    for number in range(3):
        (folder / f"scene{number}.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    return folder


@pytest.mark.parametrize("format", ["dota", "yolo", "coco", "xview"])
def test_every_format_reads_alike(images, tmp_path, format):
    scenes = read_scenes(images, write_labels(tmp_path / "labels", format))
    assert len(scenes) == 3
    assert [(annotation.name, annotation.box, annotation.quad) for annotation in scenes[2].annotations] == [
        (name, pytest.approx(box), None) for name, box in BOXES
    ]


def test_real_coco_and_xview_files(shared, tmp_path):
    aerial = shared / "aerial"
    (buildings,) = read_scenes(aerial / "geotiff", aerial / "formats/coco/buildings.json")
    assert (
        len(buildings.annotations) == 43 and sum(bool(annotation.outline) for annotation in buildings.annotations) > 35
    )
    assert (
        sum(len(scene.annotations) for scene in read_scenes(aerial / "geotiff", aerial / "formats/coco/trees.json"))
        == 6
    )
    Image.new("1", (3300, 3300)).save(tmp_path / "100.tif")
    (scene,) = read_scenes(tmp_path, aerial / "formats/xview/100_excerpt.geojson")
    assert len(scene.annotations) > 100 and all(
        Rect.of(scene.size).covers(annotation.box) for annotation in scene.annotations
    )


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("dota", "1 2 3 4 5 6 7 nan van 0", r"scene1\.txt, line 2: expected DOTA's"),
        ("yolo", "0 200 100 20 20", "line 2: expected YOLO's"),
        ("yolo", "7 .5 .5 .1 .1", "class 7 is not among the 2 class names"),
    ],
)
def test_a_bad_label_is_named(images, tmp_path, format, line, message):
    labels = write_labels(tmp_path / "labels", format)
    (labels / "scene1.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=message):
        read_scenes(images, labels)


def test_the_command_is_seeded_keeps_scenes_apart_and_says_what_it_cannot_ask(images, tmp_path, capsys):
    command = ["build", f"--images={images}", f"--labels={write_labels(tmp_path / 'labels', 'coco')}"]
    with pytest.raises(SystemExit):
        main.main([*command, f"--out={tmp_path / 'first'}"])
    assert "see --max_share" in capsys.readouterr().err and not list(tmp_path.glob("*first*"))
    for name in ("first", "second"):
        main.main([*command, f"--out={tmp_path / name}", "--max_share=1%", "--splits=val=1,test=2"])
    assert "No Relationship/NearestFarthest questions: they need five objects well apart." in capsys.readouterr().out
    assert (tmp_path / "first/Test.jsonl").read_text() == (tmp_path / "second/Test.jsonl").read_text()
    validation, test = (
        {q.extras["Scene"] for q in read_dataset(tmp_path / "first", s).questions} for s in ("val", "test")
    )
    assert (len(validation), len(test), validation & test) == (1, 2, set())


def test_two_label_files_for_one_image_are_refused(images, tmp_path):
    shutil.copytree(write_labels(tmp_path / "v1", "dota"), tmp_path / "v2")
    with pytest.raises(UserError, match=r"labelled in both .*v1.* and .*v2"):
        read_scenes(images, tmp_path)


def test_an_object_labelled_only_with_its_family_blocks_questions_about_that_family(images, tmp_path):
    labels = write_labels(tmp_path / "labels", "dota")
    for path in labels.iterdir():
        path.write_bytes(path.read_bytes() + b"\n10 10 20 10 20 20 10 20 truck 0")
    build_benchmark(images, labels, tmp_path / "out", max_share=0.01, tasks=["GlobalCount"])
    assert {question.extras["Class"] for question in read_dataset(tmp_path / "out").questions} == {"van"}


def test_it_says_which_scenes_gave_no_question(images, tmp_path, capsys):
    labels = write_labels(tmp_path / "labels", "dota")
    next(path for path in labels.iterdir() if path.stem.endswith("1")).write_text("0 0 390 0 390 240 0 240 van 0")
    main.main(["build", f"--images={images}", f"--labels={labels}", f"--out={tmp_path / 'out'}", "--max_share=1%"])
    said = "".join(capsys.readouterr())
    assert "Scene1.PNG" in said and "Scene0" not in said
