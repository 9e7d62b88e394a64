"""Each kind of query equals the same query on the labels, and a question is answered rightly or refused."""

import functools
import json
import math

import numpy as np
import pytest
import rasterio.warp
import shapely

from map_agent.asking import ask
from map_agent.imagery import Raster
from oddgrid.io.errors import UserError
from tests.search.world import TRANSFORMS, Seeing, boxes_of, scatter, write_scene

SIZE = (1400, 1100)
THINGS = scatter(1, SIZE, tile=1024)
CARS, TRUCKS, (HELICOPTER,) = (boxes_of(THINGS, kind) for kind in ("car", "truck", "helicopter"))
YELLOW = [thing.box for thing in THINGS if thing.colour == "yellow"]
METRES = 0.5 / 0.9996  # Of a pixel's side.


def step(box, transform="north-up", start=HELICOPTER.centre):
    """East and north, in metres."""
    return np.subtract(TRANSFORMS[transform] @ box.centre, TRANSFORMS[transform] @ start) / 0.9996


def distance(box):
    return math.hypot(*step(box))


def same(found, truth):
    if isinstance(truth, list):
        return np.shape(found) == np.shape(truth) and np.allclose(
            sorted(np.round(found).tolist()), sorted(truth), atol=1
        )
    return found == (pytest.approx(truth, rel=1e-2) if isinstance(truth, float) else truth)


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return functools.cache(lambda name: Raster(write_scene(folder / f"{name}.tif", THINGS, SIZE, name)))


class Remembered(Seeing):
    """The tests below show it the same few tiles many times."""

    replies = {}  # noqa: RUF012

    def _say(self, prompt, images):
        if not images:
            return super()._say(prompt, images)
        self.prompts.append(prompt)
        if (key := (prompt, hash(images[0].tobytes()))) not in self.replies:
            self.replies[key] = super()._say(prompt, images)
        return self.replies[key]


NEAR = {"near": "helicopter"}
BY_DISTANCE = sorted(CARS, key=distance)


@pytest.mark.parametrize(
    ("options", "truth"),
    [
        ({}, len(CARS)),
        ({"object": ["car", "truck"]}, len(CARS) + len(TRUCKS)),
        ({"object": "汽车"}, len(CARS)),
        ({"answer": "exists"}, "yes"),
        ({"answer": "exists", "object": "ship"}, "no"),
        ({"answer": "box", "object": "helicopter"}, [HELICOPTER]),
        ({"answer": "box", **NEAR}, BY_DISTANCE[:1]),
        ({"answer": "nearest", "k": 3, **NEAR}, BY_DISTANCE[:3]),
        ({"answer": "farthest", **NEAR}, BY_DISTANCE[-1:]),
        ({"answer": "largest", "object": "truck", "k": 2}, sorted(TRUCKS, key=lambda box: box.area)[-2:]),
        ({"answer": "smallest", "object": "truck"}, [min(TRUCKS, key=lambda box: box.area)]),
        ({"answer": "distance", **NEAR}, distance(BY_DISTANCE[0])),
        ({"answer": "density"}, len(CARS) / (math.prod(SIZE) * METRES**2 / 1e6)),
        ({"within": "250m", **NEAR}, sum(distance(car) <= 250 for car in CARS)),
        ({"within": "10m", **NEAR}, 0),
        ({"within": "0.3km", "beyond": "150 m", **NEAR}, sum(150 < distance(car) <= 300 for car in CARS)),
        ({"within": "400px", "near": "100,200"}, sum(math.dist(car.centre, (100, 200)) <= 400 for car in CARS)),
        ({"object": "truck", "longer_than": "30m"}, sum(truck.width * METRES > 30 for truck in TRUCKS)),
        ({"object": "truck", "shorter_than": "60px"}, sum(truck.width < 60 for truck in TRUCKS)),
        ({"answer": "boxes", "attribute": "yellow"}, YELLOW),
        ({"area": "0,0,700,600"}, sum(car.centre[0] <= 700 and car.centre[1] <= 600 for car in CARS)),
    ],
    ids=str,
)
def test_a_query_equals_the_labels(raster, options, truth):
    assert same(ask(raster("north-up"), model=Remembered(), **{"object": "car"} | options).value, truth)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_compass_points_are_the_true_ones(raster, transform):
    found = functools.partial(ask, raster(transform), model=Remembered(), object="car")
    steps, middle = np.array([step(car, transform) for car in CARS]), (SIZE[0] / 2, SIZE[1] / 2)
    assert found(side="north", **NEAR).value == (steps[:, 1] > 0).sum()
    assert found(side="south-west", **NEAR).value == (steps < 0).all(axis=1).sum()
    assert found(side="north").value == sum(step(car, transform, middle)[1] > 0 for car in CARS)
    assert found(side="top").value == sum(car.centre[1] < middle[1] for car in CARS)
    northernmost = max(TRUCKS, key=lambda truck: step(truck, transform)[1])
    assert same(found(object="truck", answer="outermost", side="north").value, [northernmost])
    degrees = math.degrees(math.atan2(*step(BY_DISTANCE[0], transform))) % 360
    assert abs(int(found(answer="direction", **NEAR).text.split("(")[1].split()[0]) - degrees) <= 1


def test_each_polygon_gets_its_count(raster, tmp_path):
    polygons = {"quay": shapely.Polygon([(5, 5), (1300, 40), (60, 1000)]), "yard": shapely.box(900, 500, 1390, 1090)}
    features = []
    for name, polygon in polygons.items():
        on_map = shapely.affinity.affine_transform(polygon, TRANSFORMS["rotated"].to_shapely())
        geometry = rasterio.warp.transform_geom("EPSG:32616", "EPSG:4326", on_map)
        features.append({"type": "Feature", "geometry": geometry, "properties": {"name": name}})
    (area := tmp_path / "area.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    answer = ask(raster("rotated"), model=Remembered(), object="car", answer="per_polygon", area=str(area))
    assert answer.value == {
        name: sum(shapely.contains_xy(own, *car.centre) for car in CARS) for name, own in polygons.items()
    }


def car(result="count", **keys):
    return {"objects": ["car"], "result": result, **keys}


def truck(result="count", **keys):
    return {"objects": ["truck"], "result": result, **keys}


def within(metres):
    return sum(distance(one) <= metres for one in CARS)


REFUSED, NO_PLAN = object(), None
LEFT = sum(one.centre[0] < 700 for one in CARS)
# A question, what a model might plan for it, and the answer. Some plans are wrong in ways that code can tell.
QUESTIONS = [
    ("How many cars are there?", NO_PLAN, len(CARS)),
    ("count the trucks", NO_PLAN, len(TRUCKS)),
    ("Find all trucks.", NO_PLAN, TRUCKS),
    ("Is there a helicopter in the image?", NO_PLAN, "yes"),
    ("Are there any ships?", NO_PLAN, "no"),
    ("Locate the helicopter.", NO_PLAN, [HELICOPTER]),
    ("How many cars are in [0, 0, 700, 1100]?", NO_PLAN, LEFT),
    ("Give me a tally of the cars, please.", car(), len(CARS)),
    ("I need to know how many lorries we have here", truck(), len(TRUCKS)),
    ("How many cars and trucks are there?", {"objects": ["car", "truck"], "result": "count"}, len(CARS + TRUCKS)),
    ("Find the car nearest to the helicopter.", car("nearest", **NEAR), BY_DISTANCE[:1]),
    ("Show me the 3 cars closest to the chopper", car("nearest", k=3, **NEAR), BY_DISTANCE[:3]),
    ("How many cars are within 250 m of the helicopter?", car(within="250 m", **NEAR), within(250)),
    ("How many cars are within 10 m of the helicopter?", car(within="10 m", **NEAR), 0),
    (
        "Cars more than 1,000 ft from the helicopter: how many?",
        car(beyond="1000 ft", **NEAR),
        len(CARS) - within(304.8),
    ),
    ("How far is the helicopter from the closest car?", car("distance", **NEAR), distance(BY_DISTANCE[0])),
    ("Where is the biggest truck?", truck("largest"), [max(TRUCKS, key=lambda box: box.area)]),
    ("Locate the leftmost truck.", truck("outermost", toward="left"), [min(TRUCKS, key=lambda box: box.centre)]),
    ("How many cars are in the western half?", car(part="west"), LEFT),
    ("How many of the cars are yellow?", car(attribute="yellow"), len(YELLOW)),
    ("Is any truck longer than 100 m?", truck("exists", longer_than="100 m"), "no"),
    ("How many cars are there per square kilometre?", car("density"), len(CARS) / (math.prod(SIZE) * METRES**2 / 1e6)),
    ("¿Cuántos coches hay?", car(), len(CARS)),
    ("Wie viele Autos stehen höchstens 200 m vom Hubschrauber entfernt?", car(within="200 m", **NEAR), within(200)),
    ("图中有几辆卡车", truck(), len(TRUCKS)),
    ("Trouvez tous les camions.", f"Voici :\n```json\n{json.dumps(truck('boxes'))}\n```", TRUCKS),
    ("Есть ли на снимке вертолёт?", {"objects": ["helicopter"], "result": "exists"}, "yes"),
    ("ヘリコプターに一番近い車はどこですか", car("nearest", **NEAR), BY_DISTANCE[:1]),
    ("How many cars are on the runway?", {"unsupported": "on the runway"}, REFUSED),
    ("How many cars are parked in a row?", car(arrangement="in a row"), REFUSED),
    ("How many cars are within 80 m of the helicopter?", car(), REFUSED),
    ("How many cars are within 80 m of the tower?", car(within="80 m", near="tower"), REFUSED),
    ("How many cars are close to the helicopter?", car(**NEAR), REFUSED),
    ("Count the cars within 50 of the helicopter.", car(within=50, **NEAR), REFUSED),
    ("How many cars are north of the truck?", car(side="north", near="truck"), REFUSED),
    ("How many cars are not next to a tree?", "There are about 12.", REFUSED),
    ("How many trucks face the pier?", truck("boxes"), REFUSED),
    ("How many cars except taxis?", {"unsupported": "except taxis"}, REFUSED),
    ("How many cars stand on grass?", {"objects": ["car on grass"], "result": "count"}, REFUSED),
    ("How many cars are south of the helicopter?", car(), REFUSED),
    ("How many cars lie within 90 m of the helicopter?", car(within="90 px", **NEAR), REFUSED),
    ("How many cars lie within 0.2 km of the helicopter?", car(within="200 m", **NEAR), within(200)),
    ("Locate the truck.", NO_PLAN, REFUSED),
    ("How many cars have appeared since 2019?", NO_PLAN, REFUSED),
    ("What changed between the two dates?", NO_PLAN, REFUSED),
]


@pytest.mark.parametrize(("question", "plan", "truth"), QUESTIONS, ids=range(len(QUESTIONS)))
def test_a_question_is_answered_rightly_or_refused(raster, question, plan, truth):
    model = Remembered(plans={question: plan} if plan else {})
    try:
        value = ask(raster("north-up"), question, model).value
    except UserError:
        value = None
    assert value is None if truth is REFUSED else same(value, truth)
    assert not any(question in prompt for prompt in model.prompts[1:]), "a tile's prompt holds a noun alone"


@pytest.mark.parametrize(
    ("question", "plan", "letter"),
    [
        (
            "How many cars are on each side: which half has more?\nA. left\nB. right",
            car("fullest", options={"A": "left", "B": "right"}),
            "AB"[len(CARS) > 2 * LEFT],
        ),
        (f"How many trucks?\nA. 1\nB. {len(TRUCKS)}", truck(options={"A": 1, "B": len(TRUCKS)}), "B"),
        (
            "Which is nearest to the helicopter?\nA. [0, 0]\nB. [700, 550]",
            {"result": "nearest", "options": {"A": [0, 0], "B": [700, 550]}, **NEAR},
            "B",
        ),
    ],
)
def test_the_search_chooses_among_options_in_code(raster, question, plan, letter):
    assert ask(raster("north-up"), question, Remembered(plans={question: plan})).value == letter
