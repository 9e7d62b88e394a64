import contextlib
import dataclasses
import json
import math

import jax
import pytest

from oddgrid import UserError
from oddgrid.bench import Generated, OddGridBenchmark, Released, write_released
from oddgrid.bench.prompts import boxed
from oddgrid.evaluation import evaluate, score_predictions
from oddgrid.evaluation.benchmark import collect_predictions
from oddgrid.rollout import Call, Episode, JaxModel, Reply, Request, Sampling, run_episodes, single_call
from oddgrid.vlm import collate, score
from tests.bench.oracle import odd_cell
from tests.helpers import noise_image, read_rows, write_icons


class Oracle:
    """Answers from the prompt and the pixels. It can die, or fail, after some calls."""

    batch_size = 4

    def __init__(self, name="oracle", dies_after=None, fails=False):
        self.settings, self.dies_after, self.fails, self.calls = {"name": name}, dies_after, fails, 0

    def answer(self, requests):
        if self.calls == self.dies_after:
            raise KeyboardInterrupt
        self.calls += len(requests)
        if self.fails and self.calls == 4:
            return [Reply("", error="busy <b>now</b>")] * len(requests)
        grids = [[int(word) for word in request.prompt.split() if word.isdigit()][:2] for request in requests]
        return [Reply(boxed(odd_cell(r.images[0], grid))) for r, grid in zip(requests, grids, strict=True)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grids")
    write_released(Generated(icons=write_icons(folder / "icons"), counts={"test": 14}), "test", folder)
    return folder


@pytest.fixture
def benchmark(data):
    return OddGridBenchmark(Released(str(data)), "Test")


def test_a_killed_run_loses_and_repeats_nothing(benchmark, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(benchmark, Oracle(dies_after=8), tmp_path)
    path = tmp_path / "samples.jsonl"
    path.write_bytes(path.read_bytes()[:-40])  # The kill came in the middle of a line.
    results = evaluate(benchmark, model := Oracle(), tmp_path)
    assert model.calls == 7 and [row["id"] for row in read_rows(path)] == benchmark.ids
    assert (results["count"], results["overall"], len(results["groups"])) == (14, 1, 7)
    assert "not the released set" in results["title"]


def test_everything_that_decides_a_score_is_stored(benchmark, tmp_path):
    results = evaluate(benchmark, Oracle(), tmp_path)
    (turn,) = read_rows(tmp_path / "samples.jsonl")[0]["trace"]
    assert "rows and" in turn["prompt"] and turn["reply"].startswith("\\boxed") and turn["max_tokens"] == 1024
    assert json.loads((tmp_path / "results.json").read_text()) == results
    with pytest.raises(UserError, match=r"model\.name is 'oracle' there and 'other' now"):
        evaluate(benchmark, Oracle("other"), tmp_path)


def test_failed_calls_are_shown_and_retried(benchmark, tmp_path):
    assert evaluate(benchmark, Oracle(fails=True), tmp_path)["failed"] == 4
    assert "busy &lt;b&gt;now" in (tmp_path / "report.html").read_text()
    assert evaluate(benchmark, model := Oracle(), tmp_path)["overall"] == 1 and model.calls == 4


def test_predictions_in_either_form(benchmark, tmp_path):
    evaluate(benchmark, Oracle(), tmp_path / "run")
    official = tmp_path / "run" / "official_predictions.json"
    assert score_predictions(benchmark, official, tmp_path / "official")["overall"] == 1
    lines = (tmp_path / "run" / "samples.jsonl").read_text().splitlines()
    (tmp_path / "half.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines[:7])).encode())
    results = score_predictions(benchmark, tmp_path / "half.jsonl", tmp_path / "half")
    assert (results["overall"], results["errors"]) == (0.5, {"no prediction": 7})
    other = OddGridBenchmark(Generated("small", icons=write_icons(tmp_path / "icons"), counts={"test": 14}))
    with pytest.raises(UserError, match="record 1: 'test-0-0' has another grid_size or answer"):
        score_predictions(other, official, tmp_path / "other")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"id": "x", "response": ""}'], "line 1: the data has no sample 'x'"),
        (['{"id": "test-0-1", "response": ""}'] * 2, "line 2: .* has a prediction already"),
        (['{"id": "test-0-1", "text": ""}'], "line 1: expected a field response or predict_answer"),
        (["", "{"], "line 2: not valid JSON"),
    ],
)
def test_bad_predictions_are_named(benchmark, tmp_path, lines, message):
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    with pytest.raises(UserError, match=message):
        score_predictions(benchmark, tmp_path / "p.jsonl", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_limit_is_seeded_and_even(data):
    first, again, other = (OddGridBenchmark(Released(str(data)), limit=7, seed=seed).ids for seed in (0, 0, 1))
    assert first == again != other and {int(id.rpartition("-")[2]) % 7 for id in first} == {*range(7)}


def test_a_jax_model_caps_its_replies_and_gives_a_sampled_one_its_prompt(tiny):
    model, image = JaxModel.load(tiny, "tiny", batch_size=1, max_tokens=6), (noise_image(16, 24),)
    replies = model.answer([Request("Which?", image, 99, sampling=Sampling(1.5, seed)) for seed in (0, 1, 2**63, 0)])
    assert replies[0] == replies[3] and len({reply.tokens for reply in replies}) == 3
    assert len({id(reply.prompt) for reply in replies}) == 1 and model.batch_size == 4
    assert (replies[2].finish_reason, replies[2].reply_tokens) == ("length", 6)
    assert model.settings["images"]["size"] == {"shortest_edge": 64, "longest_edge": 16384}


def test_sampled_copies_of_an_episode_are_drawn_once_and_answered_each():
    class Seeds:
        batch_size = 1

        def answer(self, requests):
            return [Reply(str(request.sampling.seed)) for request in requests]

    drawn = []
    episode = Episode("a", Call("ask", "?", ("all",), 4), single_call, drawn.append, "scene")
    copies = [dataclasses.replace(episode, sampling=Sampling(seed=seed)) for seed in (5, 7, 9)]
    assert [outcome.response for outcome in run_episodes(copies, Seeds())] == [*"579"] and drawn == ["all"]


def test_the_first_tokens_odds_agree_with_greedy_decoding(tiny):
    model, image = JaxModel.load(tiny, "tiny", batch_size=1), (noise_image(16, 24),)
    odds, greedy = model.answer([Request("Which?", image, 9, first_token=True), Request("Which?", image, 1)])
    assert max(odds.first_token, key=odds.first_token.get) == odds.text == greedy.text
    assert len(odds.first_token) > 1 and sum(map(math.exp, odds.first_token.values())) < 1


def test_a_call_that_questions_about_one_scene_share_is_made_once():
    class Counting:
        batch_size, calls = 2, 0

        def answer(self, requests):
            self.calls += len(requests)
            return [Reply(str(request.images[0].width)) for request in requests]

    call, scenes = Call("ask", "How wide?", ("all",), 4), [("a", 5), ("b", 6), ("a", 5), ("", 7), ("", 8)]
    episodes = [Episode(name, call, single_call, lambda _, w=width: noise_image(w, 4), name) for name, width in scenes]
    outcomes = run_episodes(episodes, model := Counting())
    assert [outcome.response for outcome in outcomes] == [*"56578"]
    assert model.calls == 4


def test_a_choice_of_several_tokens_gets_the_probability_of_them_all(tiny):
    image, tokens = (noise_image(16, 24),), tiny.processor.encode_reply("Magenta")[:-1]
    (reply,) = JaxModel.load(tiny, "tiny").answer([Request("Which?", image, 4, True, choices=("magenta", "1"))])
    prompts = collate([tiny.processor.encode("Which?", image)], tiny.config)
    expected = jax.jit(score)(tiny.model(), prompts, tokens[None, None])[0].sum()
    assert len(tokens) > 1 and reply.first_token["Magenta"] == pytest.approx(float(expected), abs=1e-3)


def test_a_users_backup_in_the_folder_is_neither_read_nor_deleted(benchmark, tmp_path):
    evaluate(benchmark, Oracle(), tmp_path)
    backup = (tmp_path / "samples.jsonl").read_text().replace('"score": 1.0', '"score": 0.0')
    (tmp_path / "old.samples.jsonl").write_text(backup)
    assert evaluate(benchmark, Oracle(), tmp_path)["overall"] == 1
    assert (tmp_path / "old.samples.jsonl").read_text() == backup


def test_the_export_has_the_field_that_the_authors_scorer_reads(benchmark, tmp_path):
    one = "\\boxed{ row 2 , Column 3}"
    replies = {one: "Row 2, Column 3", "Row 2, Column 3": "No answer found", one * 2: "Many answers found"}
    rows = [{"id": id, "response": reply} for id, reply in zip(benchmark.ids, replies, strict=False)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    score_predictions(benchmark, tmp_path / "p.json", tmp_path / "out")
    exported = json.loads((tmp_path / "out/official_predictions.json").read_text())
    assert [row["extract_answer"] for row in exported[:3]] == list(replies.values())


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        (3.0, "3"),
        (["B"], "B"),
        ([[1, 2.5, 3, 4]], "[[1, 2.5, 3, 4]]"),
        (math.nan, None),
        (["A", "B"], None),
        (True, None),
    ],
)
def test_a_response_that_is_not_text_is_read_rightly_or_refused(stored, text):
    arguments = [("line 1", {"id": "a", "response": stored})], ["a"], ["id"], ["response"]
    if text:
        assert collect_predictions(*arguments) == {"a": text}
    else:
        with pytest.raises(UserError, match="line 1: the reply must be text"):
            collect_predictions(*arguments)


def test_a_question_is_saved_when_it_ends_and_a_later_turn_does_not_wait_for_the_others(tmp_path):
    class Slow:
        """Each step answers the shortest request in flight."""

        batch_size, settings, has_room = 9, {"name": "slow"}, True

        def __init__(self):
            self.in_flight, self.log = {}, []

        def stream(self):
            return contextlib.nullcontext(self)

        def submit(self, requests):
            self.in_flight |= requests

        def step(self):
            name = min(self.in_flight, key=lambda name: self.in_flight[name].max_tokens)
            self.log.append((self.in_flight.pop(name).prompt, len(read_rows(tmp_path / "samples.jsonl"))))
            return {name: Reply("")}

    class Two:
        ids = ("long", "short")

        def episode(self, id):
            def step(turn, _):
                return turn + 1, "done" if turn == 2 else (Call("ask", f"{id} {turn}", (), 9 if id == "long" else 1),)

            return Episode(id, 0, step, None)

        def score(self, id, response):
            return 1

    evaluate(Two(), model := Slow(), tmp_path)
    assert model.log == [("short 0", 0), ("short 1", 0), ("long 0", 1), ("long 1", 1)]
