"""One maker of questions per task. Each yields only what the labels settle beyond doubt."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from map_agent.imagery.geometry import Rect, bracketed
from map_agent.uhr_micro.building.asking import MOST_BOXES, Asker, Draft, distance, plural
from map_agent.uhr_micro.building.scene import Thing
from map_agent.uhr_micro.masks import Mask

Drafts = Iterator[Draft]

_ONE_BOX = "Answer with one box as [x1,y1,x2,y2]."
_NUMBER = "Answer with one number."
_CLEAR_RATIO = 1.3  # By which the nearest, farthest or fullest must beat the next.
_TRIES = 40
_COMPASS = ("right", "lower right", "below", "lower left", "left", "upper left", "above", "upper right")
_QUARTERS = ("top-left quarter", "top-right quarter", "bottom-left quarter", "bottom-right quarter")


def _at(box: Rect) -> str:
    return bracketed(box.outward(), 0)


def _detection(text: str, things: Sequence[Thing]) -> Drafts:
    if 1 <= len(things) <= MOST_BOXES:
        oriented = all(thing.quad for thing in things)
        form = "oriented boxes, four corners each" if oriented else "boxes, each as [x1,y1,x2,y2]"
        shapes = ", ".join(bracketed(thing.quad if oriented and thing.quad else thing.box, 2) for thing in things)
        yield Draft(f"{text} Answer with a list of {form}.", f"[{shapes}]", things)


def _conditioned(asker: Asker, axes: Sequence[int]) -> Iterator[tuple[str, list[Thing]]]:
    """Words for the objects of a class that lie on one side of a line per axis, and those objects."""
    for _, (name, things) in itertools.product(range(_TRIES), asker.classes()):
        splits = [split for axis in axes if (split := asker.split(things, axis))]
        kept = [thing for thing in things if all(split.keeps(thing) for split in splits)]
        if len(splits) == len(axes) and 0 < len(kept) < len(things) and asker.small(kept):
            yield f"{plural(name)} whose centre lies {' and '.join(split.words for split in splits)}", kept


def _global_detection(asker: Asker) -> Drafts:
    for name, things in asker.classes():
        if asker.small(things):
            yield from _detection(f"Find all {plural(name)} in the image.", things)


def _region_detection(asker: Asker) -> Drafts:
    for region, things in asker.regions():
        yield from _detection(f"Find all {plural(things[0].name)} inside the region {_at(region)}.", things)


def _retrieval(asker: Asker) -> Drafts:
    for words, things in _conditioned(asker, (0, 1)):
        yield from _detection(f"Find all {words}.", things)


def _basic_grounding(asker: Asker) -> Drafts:
    for words, thing in asker.described():
        yield Draft(f"Locate {words}. {_ONE_BOX}", bracketed(thing.box, 2), [thing])


def _complex_grounding(asker: Asker) -> Drafts:
    for target in asker.shuffled(asker.targets)[:200]:
        reach, angle = (
            math.hypot(target.box.width, target.box.height) * asker.random.uniform(1.5, 5),
            asker.random.uniform(0, math.tau),
        )
        point = (
            round(target.box.centre[0] + reach * math.cos(angle)),
            round(target.box.centre[1] + reach * math.sin(angle)),
        )
        others = [thing for thing in asker.scene.classes[target.name] if thing is not target]
        # Even the nearest edge of any other is well beyond the target's centre.
        clear = all(not thing.box.grown(_CLEAR_RATIO * reach).contains(point) for thing in others)
        if others and clear and asker.fully_labelled(target.name) and Rect.of(asker.scene.size).contains(point):
            text = f"Locate the {target.name} nearest to the point {bracketed(point)}. {_ONE_BOX}"
            yield Draft(text, bracketed(target.box, 2), [target])


def _naming(asker: Asker, question: Callable[[Thing], str], rival: Callable[[str, str], bool]) -> Drafts:
    """Classes take turns, so that the commonest one is no good guess."""
    by_class = collections.defaultdict(list)
    for target in asker.shuffled(asker.targets):
        by_class[target.name].append(target)
    for target in filter(None, itertools.chain(*itertools.zip_longest(*by_class.values()))):
        there = {thing.name for thing in asker.scene.things if thing.box.clip(target.box).area}
        wrong = [name for name in asker.families if name not in there and rival(name, target.name)]
        if len(wrong) >= 3:
            yield Draft(question(target), target.name, [target], asker.shuffled(wrong)[:3])


def _classification(asker: Asker) -> Drafts:
    return _naming(asker, lambda thing: f"What is the object at {_at(thing.box)}?", lambda *_: True)


def _fine_grained(asker: Asker) -> Drafts:
    families = asker.families
    return _naming(
        asker,
        lambda thing: f"Which subtype is the {families[thing.name]} at {_at(thing.box)}?",
        lambda name, truth: families[name] == families[truth],
    )


def _refer_segmentation(asker: Asker) -> Drafts:
    for words, thing in asker.described():
        if thing.outline:
            yield Draft(f"Segment {words}. {_ONE_BOX}", bracketed(thing.outline, 2), [thing])


def _component_segmentation(asker: Asker) -> Drafts:
    for thing in asker.shuffled(asker.targets):
        names = collections.Counter(part.name for part in thing.parts)
        for part in (part for part in thing.parts if names[part.name] == 1):
            text = f"Segment the {part.name} of the {thing.name} inside the region {_at(thing.box)}. {_ONE_BOX}"
            yield Draft(text, Mask.from_polygon(asker.scene.size, part.outline).to_rle(), [thing])


def _global_count(asker: Asker) -> Drafts:
    for name, things in asker.classes():
        if asker.small(things):
            yield Draft(f"How many {plural(name)} are in the image? {_NUMBER}", str(len(things)), things)


def _region_count(asker: Asker) -> Drafts:
    for region, things in asker.regions():
        text = f"How many {plural(things[0].name)} are inside the region {_at(region)}? {_NUMBER}"
        yield Draft(text, str(len(things)), things)


def _conditional_count(asker: Asker) -> Drafts:
    for words, things in _conditioned(asker, [int(asker.random.integers(2))]):
        yield Draft(f"Count the {words}. {_NUMBER}", str(len(things)), things)


def _cross_region(asker: Asker) -> Drafts:
    waiting: dict[str, tuple[Rect, list[Thing]]] = {}
    for second, more in asker.regions():
        name = more[0].name
        first, things = waiting.setdefault(name, (second, more))
        if not first.clip(second).area:
            del waiting[name]
            places = f"in region A {_at(first)} and in region B {_at(second)}"
            text = f"What is the difference between the number of {plural(name)} {places}?"
            yield Draft(f"{text} Answer with one number, 0 or more.", str(abs(len(things) - len(more))), things + more)


def _direction(asker: Asker) -> Drafts:
    for pair in asker.shuffled(itertools.combinations(asker.marks.items(), 2)):
        (origin_color, origin), (color, thing) = asker.shuffled(pair)
        dx, dy = (a - b for a, b in zip(thing.box.centre, origin.box.centre, strict=True))
        eighths = math.atan2(dy, dx) / math.tau * 8
        if abs(eighths - round(eighths)) < 0.35:  # The other options are then at least 74 degrees off.
            right, *wrong = (_COMPASS[(round(eighths) + turn) % 8] for turn in (0, 2, 4, 6))
            text = f"Seen from the object ringed in {origin_color}, in which direction is the object ringed in {color}?"
            yield Draft(text, right, [origin, thing], wrong, marked=True)


def _distribution(asker: Asker) -> Drafts:
    middle = Rect.of(asker.scene.size).centre
    for name, things in asker.classes():
        quarters = collections.Counter(
            _QUARTERS[(t.box.centre[0] > middle[0]) + 2 * (t.box.centre[1] > middle[1])] for t in things
        )
        (right, most), (_, second), *_ = [*quarters.most_common(), ("", 0)]
        astride = sum(any(t.box[axis] < middle[axis] < t.box[axis + 2] for axis in (0, 1)) for t in things)
        if asker.small(things) and most - astride >= max(_CLEAR_RATIO * (second + astride), second + astride + 2):
            text = f"Which part of the image holds the most {plural(name)}?"
            yield Draft(text, right, things, [quarter for quarter in _QUARTERS if quarter != right])


def _nearest_farthest(asker: Asker) -> Drafts:
    marks = asker.marks
    for color, farthest in asker.shuffled(itertools.product(marks, (False, True))) if len(marks) == 5 else ():
        ranked = sorted(
            ((distance(marks[color], marks[other]), other) for other in marks if other != color), reverse=farthest
        )
        less, more = sorted(length for length, _ in ranked[:2])
        if more > _CLEAR_RATIO * less:
            right, *wrong = (f"the one ringed in {other}" for _, other in ranked)
            text = (
                f"Which ringed object is {'farthest from' if farthest else 'nearest to'} the object ringed in {color}?"
            )
            yield Draft(text, right, list(marks.values()), wrong, marked=True)


# Each task's maker, and what it needs of the labels beyond small objects.
MAKERS: dict[str, tuple[Callable[[Asker], Drafts], str]] = {
    "Grounding/GlobalDetection": (
        _global_detection,
        f"a class with at most {MOST_BOXES} objects in a scene, all small",
    ),
    "Grounding/RegionDetection": (_region_detection, "a region whose border cuts no object of the class"),
    "Grounding/MultiConditionRetrieval": (_retrieval, "two lines that cut no object of a class"),
    "Grounding/BasicGrounding": (_basic_grounding, "an object that is the only or the clear outermost of its class"),
    "Grounding/ComplexGrounding": (_complex_grounding, "an object that is clearly the nearest of its class to a point"),
    "Understanding/Classification": (_classification, "four or more classes"),
    "Understanding/Fine-grainedRecognition": (_fine_grained, "four classes with one supercategory or last word"),
    "Understanding/ReferSegmentation": (_refer_segmentation, "polygon masks, on objects that words can pick out"),
    "Understanding/ComponentSegmentation": (_component_segmentation, "polygon masks of parts (COCO, with part_of)"),
    "Count/GlobalCount": (_global_count, "a class whose objects in a scene are all small"),
    "Count/RegionCount": (_region_count, "a region whose border cuts no object of the class"),
    "Count/ConditionalCount": (_conditional_count, "a line that cuts no object of a class"),
    "Count/CrossRegionCompare": (_cross_region, "two separate regions with objects of one class"),
    "Relationship/RelationshipRecognition": (_direction, "two objects well apart"),
    "Relationship/distributionUnderstanding": (_distribution, "a class that clearly favours one quarter of a scene"),
    "Relationship/NearestFarthest": (_nearest_farthest, "five objects well apart"),
}
