"""Labels as real tools export them."""

import json

import numpy as np
import pytest
import rasterio.warp
import shapely
from PIL import Image

from map_agent.building import build_benchmark
from map_agent.building.labels import read_scenes
from map_agent.building.labels.geojson import Naming
from map_agent.imagery import Raster, Rect, views
from map_agent.uhr_micro import read_dataset
from oddgrid import UserError
from tests.helpers import write_geotiff
from tests.uhr_micro.sighted import paint

BOX = (200, 150, 240, 162)
SHIP = {"image_id": 1, "category_id": 1, "bbox": [200, 150, 40, 12]}


@pytest.fixture
def write(tmp_path):
    """Writes files by name: text, JSON, or for None an image of 400 x 300. Returns the folder."""

    def write(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                paint((400, 300), []).save(tmp_path / name)
            else:
                (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return write


def coco(images=((1, "a.png"),), annotations=(SHIP,), categories=({"id": 1, "name": "ship"},)):
    listed = [{"id": id, "file_name": name} for id, name in images]
    return {"images": listed, "annotations": annotations, "categories": categories}


def voc(inner):
    return f"\ufeff\n<?xml version='1.0'?><annotation><filename>old.jpg</filename><object>{inner}</object></annotation>"


BNDBOX = "<bndbox><xmin>200</xmin><ymin>150.0</ymin><xmax> 240</xmax><ymax>162</ymax></bndbox>"
TURNED = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ROOT = [{"id": 0, "name": "ship", "supercategory": "none"}, {"id": 1, "name": "ship", "supercategory": "ship"}]


@pytest.mark.parametrize(
    ("labels", "box"),
    [
        ({"l.json": coco(annotations=[SHIP | {"attributes": {"rotation": 90}}])}, (214, 136, 226, 176)),
        ({"A.XML": voc(f"<name>Ship</name>{BNDBOX}<part><name>bow</name></part>"), "sets/val.txt": "a"}, BOX),
        ({"a.xml": voc(f"<name>ship</name>{BNDBOX}{TURNED}")}, (214, 136, 226, 176)),
        ({"a.txt": "0 .55 .52 .1 .04 .55 .52 2 .5 .5 1", "data.yaml": "names: [ship]\nkpt_shape: [2, 3]"}, BOX),
        ({"a.txt": "0 .5 .5 .6 .5 .6 .54 .5 .54", "data.yaml": "names: [ship, null]", "README.txt": "Hi"}, BOX),
        ({"a.txt": "200 150 240 150 240 162 200 162 ship 0.0"}, BOX),
        ({"README.roboflow.txt": "It has 1 image.", "_annotations.coco.json": coco(categories=ROOT)}, BOX),
    ],
)
def test_the_box_is_where_the_object_is(write, labels, box):
    folder = write({"a.png": None, **labels})
    ((found,),) = (scene.annotations for scene in read_scenes(folder, folder))
    assert (found.name, found.box, found.family) == ("ship", pytest.approx(box), "")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"l.json": coco([(1, "a.png"), (1, "b.png")])}, "the image id 1 is repeated, for a.png and b.png"),
        ({"l.json": coco([(1, "x/a.png"), (2, "y/a.png")])}, "labelled in both x/a.png of .* and y/a.png of"),
        ({"l.json": coco(categories=[{"id": 1, "name": None}])}, "annotation 1: .*the class has no name"),
        ({"a.txt": "0 .5 .5 .1 .1", "data.yaml": "names: [null]"}, "line 1: .*the class has no name"),
        ({"a.txt": "0 .55 .52 .1 .04 .55 .52 .56 .52", "classes.txt": "ship"}, "keypoints"),
        ({"a.txt": "0 .55 .52 .1 .04 .55 .52 2 .5 .5 1", "classes.txt": "ship"}, "keypoints"),
        ({"a.txt": "1 1 9 1 9 9 1 9 ship 0.93"}, "has a score"),
        ({"a.txt": "1 1 9 1 9 9 1 9 ship 93"}, "has a score"),
        ({"l.json": coco(annotations=[SHIP | {"score": 0.3}])}, "has a score"),
        ({"a.txt": "1 1 9 1 9 9 1 9 ship 0.93 0"}, "has a score"),
        ({"a.xml": voc("<name>ship</name>")}, r"a\.xml, object 1: expected Pascal VOC's"),
        ({"a.xml": "<annotation><object>"}, "not valid XML"),
    ],
)
def test_what_would_be_wrong_ground_truth_is_refused(write, labels, message):
    folder = write({"a.png": None, **labels})
    with pytest.raises(UserError, match=message):
        read_scenes(folder, folder)


@pytest.mark.parametrize("other", ["f2/1.png", "f2/2.png"])
def test_labels_do_not_move_to_another_folders_image_of_that_name(write, capsys, other):
    folder = write({"f2/1.png": None, other: None, "l.json": coco([(1, "f1\\1.png"), (2, other)])})
    assert [scene.annotations for scene in read_scenes(folder, folder / "l.json")] == [[]]
    assert "such as f1/1.png" in capsys.readouterr().err


def test_turned_boxes_are_not_taken_for_keypoints(write):
    rows = ["0 .5459 .0309 .5195 .1153 .4563 .0956 .4827 .0111", "0 .1 .1 .3 .12 .29 .3 .09 .28"]
    folder = write({"a.png": None, "a.txt": "\n".join(rows), "classes.txt": "0 ship"})
    assert [(one.name, len(one.quad)) for one in read_scenes(folder, folder)[0].annotations] == [("ship", 8)] * 2


def test_splits_with_the_same_file_names_keep_their_own_labels(write):
    rows = {"labels/train/1.txt": "0 .5 .5 .1 .1", "labels/val/1.txt": "", "classes.txt": "ship"}
    folder = write({"images/train/1.png": None, "images/val/1.png": None, **rows})
    assert [len(scene.annotations) for scene in read_scenes(folder / "images", folder / "labels")] == [1, 0]


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_the_truth_of_a_rotated_photo_lies_on_its_object(write, tmp_path, drawn_on):
    exif, picture = Image.Exif(), paint((400, 300), [("green", BOX)])
    exif[0x0112] = 6
    (picture.rotate(90, expand=True) if drawn_on == "upright" else picture).save(tmp_path / "a.jpg", exif=exif)
    labels = coco([(1, "a.jpg")])
    labels["images"][0] |= {"width": 400, "height": 300}
    write({"a.txt": "0 .55 .52 .1 .04", "classes.txt": "ship"} if drawn_on == "upright" else {"l.json": labels})
    build_benchmark(tmp_path, tmp_path, tmp_path / "out", max_share=0.01, tasks=["GlobalDetection"])
    (question,) = read_dataset(tmp_path / "out").questions
    raster = Raster(tmp_path / "out" / question.image, upright=False)
    assert np.asarray(raster.draw(views.exact(Rect(*json.loads(question.answer)[0]))))[..., 1].mean() > 230


@pytest.mark.parametrize("crs", ["EPSG:32616", "EPSG:4326", "unstated"])
def test_footprints_fall_on_the_images_that_lie_there(write, tmp_path, crs):
    write_geotiff(tmp_path / "here.tif", np.zeros((1, 300, 400), np.uint8))
    write_geotiff(tmp_path / "far.tif", np.ones((1, 300, 400), np.uint8), crs="EPSG:32631")
    ring = [[733700, 3724925], [733720, 3724925], [733710, 3724919], [733700, 3724925]]
    polygon = {"type": "Polygon", "coordinates": [ring]}
    polygon = rasterio.warp.transform_geom("EPSG:32616", crs, polygon) if crs == "EPSG:4326" else polygon
    stored = {
        "type": "FeatureCollection",
        "features": [{"type": "Feature", "geometry": polygon, "properties": {"Art": "ship"}}],
    }
    stored |= {"crs": {"type": "name", "properties": {"name": crs}}} if crs == "EPSG:32616" else {}
    (tmp_path / "far.tif").unlink() if crs == "unstated" else None
    write({"l.geojson": stored})
    with pytest.raises(UserError, match=r"no property gives the class.*The first has art"):
        read_scenes(tmp_path, tmp_path)
    (scene,) = read_scenes(tmp_path, tmp_path, naming=Naming(field="Art"))
    assert (scene.image.name, scene.annotations[0].box) == ("here.tif", pytest.approx(BOX, abs=0.01))


def test_real_footprints_agree_with_their_coco_export(shared):
    folder = shared / "aerial"
    (placed,) = read_scenes(folder / "geotiff", folder / "geotiff/geotiff_labels.geojson")
    (exported,) = read_scenes(folder / "geotiff", folder / "formats/coco/buildings.json")
    assert list(placed.classes) == ["building"] and len(placed.annotations) == 43
    for one in placed.annotations:
        assert min(np.abs(np.subtract(one.box, other.box)).max() for other in exported.annotations) < 1


def read_names(folder):
    (scene,) = read_scenes(folder, folder)
    return [annotation.name for annotation in scene.annotations if not annotation.doubtful]


def test_what_coco_says_to_ignore_is_no_target(write):
    assert read_names(write({"a.png": None, "a.json": coco(annotations=[SHIP, SHIP | {"ignore": 1}])})) == ["ship"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"classes.txt": "dog\ncat\n", "data.yaml": "names: [ship, car]"}, ["ship", "car"]),
        ({"classes.txt": "# classes\nship  # any kind\ncar\n"}, ["ship", "car"]),
        ({"classes.txt": "0 ship\n1 car\n"}, ["ship", "car"]),
        ({"classes.txt": "1 storey\n2 storey\n"}, ["1 storey", "2 storey"]),
        ({"classes.txt": "737 jet\n320 airliner\n"}, ["737 jet", "320 airliner"]),
        ({"classes.txt": "1 ship\n2 car\n"}, "an id or part of the name"),
        ({"classes.txt": "dog\ncat\n", "../data.yaml": "names: [ship, car]"}, "name the classes differently"),
    ],
)
def test_yolos_class_names(write, names, expected):
    contents = {"a.png": None, "a.txt": "# made by a tool\n0 .1 .2 .1 .1\n1 .5 .5 .1 .1 # checked\n"} | names
    folder = write({f"set/{name}": content for name, content in contents.items()}) / "set"
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_names(folder)
    else:
        assert read_names(folder) == expected


def test_longitudes_past_180_in_and_out(write, tmp_path):
    placed = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-4, 0, 179.99, 0, -1e-4, -16.8)}
    frame = Raster(write_geotiff(tmp_path / "a.tif", np.zeros((1, 100, 200), np.uint8), **placed)).map_frame
    huts = [shapely.box(x, -16.806, x + 0.001, -16.805) for x in (179.995, -179.995, 0)]
    features = [{"type": "Feature", "geometry": hut.__geo_interface__, "properties": {"class": "hut"}} for hut in huts]
    (scene,) = read_scenes(tmp_path, write({"huts.geojson": {"type": "FeatureCollection", "features": features}}))
    assert [round(annotation.box.left) for annotation in scene.annotations] == [50, 150]
    written = shapely.geometry.shape(frame.to_geojson(shapely.box(50, 0, 150, 10)))
    spans = sorted(part.bounds[::2] for part in written.geoms)
    assert spans == [pytest.approx((-180, -179.995)), pytest.approx((179.995, 180))]


def test_a_world_file_with_a_prj(write):
    crs = rasterio.CRS.from_epsg(32632)
    folder = write({"a.png": None, "a.pgw": "1\n0\n0\n-1\n500000.5\n4999999.5\n", "a.prj": crs.to_wkt()})
    frame = Raster(folder / "a.png").map_frame
    assert frame.crs == crs and frame.to_pixels(shapely.Point(500100, 4999900)).equals(shapely.Point(100, 100))


def test_copies_in_another_format_are_one_scene(write, capsys):
    label = "200 150 204 150 204 154 200 154 ship 0\n"
    folder = write({"a.png": None, "b.tif": None, "a.txt": label, "b.txt": label})
    with pytest.raises(UserError, match=r"1 scene.s. cannot fill 2 splits"):
        build_benchmark(folder, folder, folder / "out", splits={"Train": 1, "Test": 1}, max_share=0.01)
