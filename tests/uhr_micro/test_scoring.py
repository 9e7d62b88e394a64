import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw

from map_agent.imagery import Raster, Rect
from map_agent.questions.masks import Mask, mask_score
from map_agent.questions.protocols import rewrite_question
from map_agent.questions.scoring import judge_leniently, read_truth
from map_agent.questions.tasks import WITH_COORDINATES, Kind
from map_agent.uhr_micro import TASKS, Frame, aggregate, judge
from map_agent.uhr_micro.sam import Sam, enlarge
from tests.helpers import vectors

FRAME = Frame((1000, 1000))
TRUTHS = {
    "Count/GlobalCount": "12",
    "Understanding/Classification": "B",
    "Grounding/BasicGrounding": "[10,10,50,50]",
    "Grounding/GlobalDetection": "[[10,10,50,50],[100,100,120,130]]",
    "Understanding/ReferSegmentation": "[10,10,50,10,50,50]",
}
COUNT, CHOICE, BOX, BOXES, _ = TRUTHS
QUESTION = "What is it?\nA. ship\nB. cargo ship\nC. plane\nD. car"


def conformance(kind):
    return pytest.mark.parametrize("vector", vectors("uhr_micro_scoring", kind), ids=lambda vector: vector["id"])


def frame_of(vector):
    size, shown = (vector["image_size"]["width"], vector["image_size"]["height"]), vector.get("model_input")
    if not shown:
        return Frame(size, vector.get("protocol"))
    affine = tuple(shown[key] for key in ("scale_x", "scale_y", "offset_x", "offset_y"))
    return Frame(size, vector["protocol"], (shown["width"], shown["height"]), affine)


@conformance("response")
def test_responses_conform(vector):
    expected, frame, prompts = vector["expected"], frame_of(vector), []

    def segment(box):
        prompts.append(box)
        return Mask.from_box(frame.size, box)

    verdict = judge(vector["task"], vector["answer"], vector["response"], frame, segment)
    assert (verdict.parse_status, verdict.protocol_status) == (expected["parse_status"], expected["protocol_status"])
    if isinstance(expected["parsed"], list):
        assert list(verdict.parsed) == [pytest.approx(box, abs=1e-9) for box in expected["parsed"]]
    else:
        assert verdict.parsed == expected["parsed"]
    if expected["score"] is not None:
        assert verdict.scores == pytest.approx(expected["score"], abs=1e-9)
    if "matches" in expected:
        assert verdict.details.get("matches", dict.fromkeys(verdict.scores, 0)) == expected["matches"]
    assert prompts == ([pytest.approx(expected["sam2_box"], abs=1e-9)] if expected.get("sam2_box") else [])


@conformance("mask")
def test_masks_conform(vector):
    size, expected = frame_of(vector).size, vector["expected"]
    truth = read_truth(vector["task"], vector["answer"], size)
    assert (truth.to_rle(), truth.area) == (expected["gt_mask_rle"], expected["gt_area"])
    found = mask_score(Mask.from_rle(size, vector["pred_mask_rle"]), truth)
    assert found == pytest.approx((expected["score"], expected["iou"]), abs=1e-9)


@conformance("question")
def test_questions_conform(vector):
    try:
        found = rewrite_question(vector["question"], frame_of(vector), may_locate=vector["task"] in WITH_COORDINATES)
    except ValueError:
        found = None
    assert found == vector["expected"]["question"]


@conformance("aggregate")
def test_aggregates_conform(vector):
    found = aggregate(vector["scores"])
    for key, expected in vector["expected"].items():
        assert found[key] == pytest.approx(expected, abs=1e-9)


def both(task, reply):
    official = judge(task, TRUTHS[task], reply, FRAME)
    lenient = judge_leniently(official, task, QUESTION, TRUTHS[task], reply, FRAME, None)
    return official.scores["iou_0.3"], lenient.scores["iou_0.3"]


PIECES = [*"[]{}(),.:-'\"\\<> \n\0AB1", "Final answer:", "<answer>", "</answer>", "1e999", "9" * 400, "[10,10,50,50]"]


@given(
    st.lists(st.sampled_from([*PIECES, "'bbox_2d':", "\ud800", "٣", "True", "1j"]), max_size=14).map("".join)
    | st.text()
)
def test_any_reply_scores_from_0_to_1_and_no_less_leniently(reply):
    for task in TRUTHS:
        official, lenient = both(task, reply)
        assert 0 <= official <= lenient <= 1


@pytest.mark.parametrize(
    "piece", [*"[<('\" 1-", "<answer", "<answer>", "answer ", "f'{a}' ", "1+", "] ", "(1,", "0,000"]
)
def test_a_megabyte_of_anything_is_refused_without_stalling(piece):
    """Quadratic time would be hours here."""
    body = piece * (2**20 // len(piece))
    for task, reply in [(COUNT, f"<answer>{body}</answer>"), (CHOICE, f"answer {body}"), (BOXES, f"answer: [{body}]")]:
        assert both(task, reply)[0] == 0


def test_a_megabyte_of_boxes_is_scored():
    boxes = [f"[10,10,50,{50 + n / 1e5}]" for n in range(48_000)]
    assert both(BOXES, f"[{','.join(boxes)}]")[0] == pytest.approx(2 / 48_002)


@pytest.mark.parametrize("reply", ["[{[1,2,3,4]}]", f"[1,2,3,{'9' * 400}]", "9" * 5000])
def test_replies_that_crash_the_official_code_score_0(reply):
    assert [judge(task, truth, reply, FRAME).scores["iou_0.3"] for task, truth in TRUTHS.items()] == [0] * 5


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        (COUNT, "12."),
        (COUNT, "In [1, 2, 3, 4] there are twelve."),
        (COUNT, "I see 3 rows. **Final answer:** 12"),
        (CHOICE, "**B**"),
        (CHOICE, "B) cargo ship"),
        (CHOICE, "A cargo ship, I think."),
        (BOX, '```json\n[{"bbox_2d": [10, 10, 50, 50]}]\n```'),
        (BOX, "(50, 50), (10, 10)"),
        (BOXES, "[\n [10,10,50,50],\n [100,100,120,130]\n]"),
    ],
)
def test_the_lenient_parser_reads_what_the_official_one_refuses(task, reply):
    assert both(task, reply) == (0, 1)


@given(arrays(bool, (2, 5, 7)))
def test_masks_agree_with_pycocotools_and_with_arrays(pair):
    first, second = (Mask.from_windows((7, 5), [(0, 0, pixels[:, :3]), (3, 0, pixels[:, 3:])]) for pixels in pair)
    assert first.to_rle() == pycocotools.mask.encode(np.asfortranarray(pair[0], np.uint8))["counts"].decode()
    assert Mask.from_rle((7, 5), first.to_rle()).area == pair[0].sum()
    assert first.overlap(second) == pair.all(axis=0).sum()
    if first.area:
        places = np.argwhere(pair[0])[:, ::-1]
        assert first.centroid() == pytest.approx(places.mean(axis=0))
        assert first.extent() == (*places.min(axis=0), *places.max(axis=0) + 1)


@given(st.lists(st.tuples(st.floats(-20, 80), st.floats(-20, 60)), min_size=3, max_size=7))
def test_a_polygon_is_drawn_as_on_the_full_canvas(points):
    canvas = Image.new("L", (60, 40))
    ImageDraw.Draw(canvas).polygon([(int(x), int(y)) for x, y in points], fill=1, outline=1)
    expected = Mask.from_windows((60, 40), [(0, 0, np.asarray(canvas, bool))])
    assert Mask.from_polygon((60, 40), np.ravel(points)).to_rle() == expected.to_rle()


def test_logits_are_enlarged_as_torch_does_it():
    torch = pytest.importorskip("torch")
    logits = np.random.default_rng(0).normal(-1.5, 1, (16, 16)).astype(np.float32)
    logits[:4] = -1
    full = torch.nn.functional.interpolate(torch.tensor(logits)[None, None], (333, 701), mode="bilinear")[0, 0] > 0
    assert mask_score(enlarge(logits, (701, 333)), Mask.from_windows((701, 333), [(0, 0, full.numpy())]))[1] > 0.9995
    assert enlarge(-np.abs(logits), (701, 333)).area == 0


def test_sam_finds_the_shape_inside_a_box(tmp_path):
    pytest.importorskip("torch")
    triangle, image = [900, 300, 1200, 320, 950, 600], Image.new("RGB", (1600, 900), "darkgreen")
    ImageDraw.Draw(image).polygon(triangle, "white")
    image.save(tmp_path / "scene.png")
    mask = Sam("facebook/sam2.1-hiera-tiny")(Raster(tmp_path / "scene.png"), Rect.around(triangle))
    assert mask_score(mask, Mask.from_polygon(image.size, triangle))[1] > 0.9


def test_there_are_sixteen_tasks():
    assert len(TASKS) == 16 and list(TASKS.values()).count(Kind.MASK) == 2
