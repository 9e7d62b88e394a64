"""One maker of questions per task. Each yields only what the labels settle beyond doubt."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from map_agent.building.asking import MOST_BOXES, Draft, QuestionGenerator, distance, plural
from map_agent.building.scene import Annotation
from map_agent.imagery.geometry import Rect, bracketed
from map_agent.questions.masks import Mask

Drafts = Iterator[Draft]

_ONE_BOX = "Answer with one box as [x1,y1,x2,y2]."
_NUMBER = "Answer with one number."
_CLEAR_RATIO = 1.3  # By which the nearest, farthest or fullest must beat the next.
_TRIES = 40
_COMPASS = ("right", "lower right", "below", "lower left", "left", "upper left", "above", "upper right")
_QUARTERS = ("top-left quarter", "top-right quarter", "bottom-left quarter", "bottom-right quarter")


def _at(box: Rect) -> str:
    return bracketed(box.outward(), 0)


def _detection(text: str, annotations: Sequence[Annotation]) -> Drafts:
    if 1 <= len(annotations) <= MOST_BOXES:
        oriented = all(annotation.quad for annotation in annotations)
        form = "oriented boxes, four corners each" if oriented else "boxes, each as [x1,y1,x2,y2]"
        shapes = ", ".join(
            bracketed(annotation.quad if oriented and annotation.quad else annotation.box, 2)
            for annotation in annotations
        )
        yield Draft(f"{text} Answer with a list of {form}.", f"[{shapes}]", annotations)


def _conditioned(generator: QuestionGenerator, axes: Sequence[int]) -> Iterator[tuple[str, list[Annotation]]]:
    """Words for the objects of a class that lie on one side of a line per axis, and those objects."""
    for _, (name, annotations) in itertools.product(range(_TRIES), generator.classes()):
        splits = [split for axis in axes if (split := generator.split(annotations, axis))]
        kept = [annotation for annotation in annotations if all(split.keeps(annotation) for split in splits)]
        if len(splits) == len(axes) and 0 < len(kept) < len(annotations) and generator.small(kept):
            yield f"{plural(name)} whose centre lies {' and '.join(split.words for split in splits)}", kept


def _global_detection(generator: QuestionGenerator) -> Drafts:
    for name, annotations in generator.classes():
        if generator.small(annotations):
            yield from _detection(f"Find all {plural(name)} in the image.", annotations)


def _region_detection(generator: QuestionGenerator) -> Drafts:
    for region, annotations in generator.regions():
        yield from _detection(f"Find all {plural(annotations[0].name)} inside the region {_at(region)}.", annotations)


def _retrieval(generator: QuestionGenerator) -> Drafts:
    for words, annotations in _conditioned(generator, (0, 1)):
        yield from _detection(f"Find all {words}.", annotations)


def _basic_grounding(generator: QuestionGenerator) -> Drafts:
    for words, annotation in generator.described():
        yield Draft(f"Locate {words}. {_ONE_BOX}", bracketed(annotation.box, 2), [annotation])


def _complex_grounding(generator: QuestionGenerator) -> Drafts:
    for target in generator.shuffled(generator.targets)[:200]:
        reach, angle = (
            math.hypot(target.box.width, target.box.height) * generator.random.uniform(1.5, 5),
            generator.random.uniform(0, math.tau),
        )
        point = (
            round(target.box.centre[0] + reach * math.cos(angle)),
            round(target.box.centre[1] + reach * math.sin(angle)),
        )
        near = generator.scene.near(Rect(*point, *point).grown(_CLEAR_RATIO * reach + 1))
        others = [annotation for annotation in near if annotation.name == target.name and annotation is not target]
        # Even the nearest edge of any other is well beyond the target's centre.
        clear = all(not annotation.box.grown(_CLEAR_RATIO * reach).contains(point) for annotation in others)
        is_one_of_several = len(generator.scene.classes[target.name]) > 1
        if (
            is_one_of_several
            and clear
            and generator.fully_labelled(target.name)
            and Rect.of(generator.scene.size).contains(point)
        ):
            text = f"Locate the {target.name} nearest to the point {bracketed(point)}. {_ONE_BOX}"
            yield Draft(text, bracketed(target.box, 2), [target])


def _naming(
    generator: QuestionGenerator, question: Callable[[Annotation], str], rival: Callable[[str, str], bool]
) -> Drafts:
    """Classes take turns, so that the commonest one is no good guess."""
    by_class = collections.defaultdict(list)
    for target in generator.shuffled(generator.targets):
        by_class[target.name].append(target)
    rivals = {
        truth: [name for name in generator.families if name != truth and rival(name, truth)] for truth in by_class
    }
    for target in filter(None, itertools.chain(*itertools.zip_longest(*by_class.values()))):
        there = {one.name for one in generator.scene.near(target.box) if one.box.clip(target.box).area}
        wrong = [name for name in rivals[target.name] if name not in there]
        if wrong:
            yield Draft(question(target), target.name, [target], wrong, is_naming=True)


def _classification(generator: QuestionGenerator) -> Drafts:
    return _naming(generator, lambda annotation: f"What is the object at {_at(annotation.box)}?", lambda *_: True)


def _fine_grained(generator: QuestionGenerator) -> Drafts:
    families = generator.families
    return _naming(
        generator,
        lambda annotation: f"Which subtype is the {families[annotation.name]} at {_at(annotation.box)}?",
        lambda name, truth: families[name] == families[truth],
    )


def _refer_segmentation(generator: QuestionGenerator) -> Drafts:
    for words, annotation in generator.described():
        if annotation.outline:
            yield Draft(f"Segment {words}. {_ONE_BOX}", bracketed(annotation.outline, 2), [annotation])


def _component_segmentation(generator: QuestionGenerator) -> Drafts:
    for annotation in generator.shuffled(generator.targets):
        names = collections.Counter(part.name for part in annotation.parts)
        for part in (part for part in annotation.parts if names[part.name] == 1):
            text = (
                f"Segment the {part.name} of the {annotation.name} inside the region {_at(annotation.box)}. {_ONE_BOX}"
            )
            yield Draft(text, Mask.from_polygon(generator.scene.size, part.outline).to_rle(), [annotation])


def _global_count(generator: QuestionGenerator) -> Drafts:
    for name, annotations in generator.classes():
        if generator.small(annotations):
            yield Draft(f"How many {plural(name)} are in the image? {_NUMBER}", str(len(annotations)), annotations)


def _region_count(generator: QuestionGenerator) -> Drafts:
    for region, annotations in generator.regions():
        text = f"How many {plural(annotations[0].name)} are inside the region {_at(region)}? {_NUMBER}"
        yield Draft(text, str(len(annotations)), annotations)


def _conditional_count(generator: QuestionGenerator) -> Drafts:
    for words, annotations in _conditioned(generator, [int(generator.random.integers(2))]):
        yield Draft(f"Count the {words}. {_NUMBER}", str(len(annotations)), annotations)


def _cross_region(generator: QuestionGenerator) -> Drafts:
    waiting: dict[str, tuple[Rect, list[Annotation]]] = {}
    for second, more in generator.regions():
        name = more[0].name
        first, annotations = waiting.setdefault(name, (second, more))
        if not first.clip(second).area:
            del waiting[name]
            places = f"in region A {_at(first)} and in region B {_at(second)}"
            text = f"What is the difference between the number of {plural(name)} {places}?"
            yield Draft(
                f"{text} Answer with one number, 0 or more.", str(abs(len(annotations) - len(more))), annotations + more
            )


def _direction(generator: QuestionGenerator) -> Drafts:
    for pair in generator.shuffled(itertools.combinations(generator.marks.items(), 2)):
        (origin_color, origin), (color, annotation) = generator.shuffled(pair)
        dx, dy = (a - b for a, b in zip(annotation.box.centre, origin.box.centre, strict=True))
        eighths = math.atan2(dy, dx) / math.tau * 8
        if abs(eighths - round(eighths)) < 0.35:  # The other options are then at least 74 degrees off.
            right, *wrong = (_COMPASS[(round(eighths) + turn) % 8] for turn in (0, 2, 4, 6))
            text = f"Seen from the object ringed in {origin_color}, in which direction is the object ringed in {color}?"
            yield Draft(text, right, [origin, annotation], wrong, marked=True)


def _distribution(generator: QuestionGenerator) -> Drafts:
    middle = Rect.of(generator.scene.size).centre
    for name, annotations in generator.classes():
        quarters = collections.Counter(
            _QUARTERS[(t.box.centre[0] > middle[0]) + 2 * (t.box.centre[1] > middle[1])] for t in annotations
        )
        (right, most), (_, second), *_ = [*quarters.most_common(), ("", 0)]
        astride = sum(any(t.box[axis] < middle[axis] < t.box[axis + 2] for axis in (0, 1)) for t in annotations)
        if generator.small(annotations) and most - astride >= max(
            _CLEAR_RATIO * (second + astride), second + astride + 2
        ):
            text = f"Which part of the image holds the most {plural(name)}?"
            yield Draft(text, right, annotations, [quarter for quarter in _QUARTERS if quarter != right])


def _nearest_farthest(generator: QuestionGenerator) -> Drafts:
    marks = generator.marks
    for color, farthest in generator.shuffled(itertools.product(marks, (False, True))) if len(marks) == 5 else ():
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
MAKERS: dict[str, tuple[Callable[[QuestionGenerator], Drafts], str]] = {
    "Grounding/GlobalDetection": (
        _global_detection,
        f"a class with at most {MOST_BOXES} objects in a scene, all small",
    ),
    "Grounding/RegionDetection": (_region_detection, "a region whose border cuts no object of the class"),
    "Grounding/MultiConditionRetrieval": (_retrieval, "two lines that cut no object of a class"),
    "Grounding/BasicGrounding": (_basic_grounding, "an object that is the only or the clear outermost of its class"),
    "Grounding/ComplexGrounding": (_complex_grounding, "an object that is clearly the nearest of its class to a point"),
    "Understanding/Classification": (_classification, "small objects of two or more classes"),
    "Understanding/Fine-grainedRecognition": (
        _fine_grained,
        "small objects of two classes of one supercategory or last word",
    ),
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
