import collections
import dataclasses

import cachetools
import jax
import numpy as np
import pytest

from oddgrid.distributed.placement import STRATEGIES, Program
from oddgrid.rollout import IMAGE, JaxModel, Message, Request, Sampling
from oddgrid.vlm import collate, generate
from oddgrid.vlm.catalogue import known_config
from tests.helpers import noise_image

OVERVIEW, OTHER, CROP = noise_image(48, 32), noise_image(48, 32, 1), noise_image(32, 40, 2)
OPENING = Message("user", (IMAGE, "Which one is odd?"))
LATER = (OPENING, Message("assistant", "Row 1"), Message("user", (IMAGE, "And now?")))


def asked(prompt, *images):
    return Request(prompt, images, 4, recurs=True)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("oddgrid.rollout.prefixes._LEAST_PIECE", 16)


@pytest.fixture
def launches(monkeypatch):
    """Counts the programs that give keys and values, and those that give replies."""
    counts, run = collections.Counter(), Program.__call__

    def counted(program, *arguments):
        result = run(program, *arguments)
        counts[type(result).__name__] += 1
        return result

    monkeypatch.setattr(Program, "__call__", counted)
    return counts


@pytest.fixture(scope="module")
def model(tiny):
    return on_two_devices(tiny, "pmap")


def on_two_devices(tiny, strategy):
    placement = STRATEGIES[strategy](jax.devices()[:2])
    return JaxModel(tiny.config, placement.put(tiny.model().weights()), tiny.processor, placement, batch_size=4)


@pytest.fixture(autouse=True)
def _nothing_kept(model):
    model.replace_weights(model._weights)


def assert_as_when_read_whole(tiny, requests, replies):
    prompts = [tiny.processor.encode(request.prompt, request.images) for request in requests]
    wanted = generate(tiny.model(), collate(prompts, tiny.config), max_tokens=4)
    for reply, (tokens,), (length,), (logp,) in zip(replies, wanted.tokens, wanted.lengths, wanted.logp, strict=True):
        assert list(reply.tokens) == tokens[:length].tolist()
        np.testing.assert_allclose(reply.logp, logp[:length], atol=1e-4)


def test_prompts_read_in_pieces_or_apart_are_decoded_together_and_answered_as_when_read_whole(tiny, model, launches):
    requests = [
        asked(LATER, OVERVIEW, CROP),
        asked("Which?", OTHER),
        Request("No image.", (), 4),
        asked((Message("user", ("Look at this:", IMAGE, "Row 1, Column 2?")),), OVERVIEW),
    ]
    replies = model.answer(requests)
    assert launches["Replies"] == 1
    assert_as_when_read_whole(tiny, requests, replies)


def test_a_sharded_model_reuses_openings_too(tiny, launches):
    model, requests = on_two_devices(tiny, "fsdp"), [asked("Which?", OTHER), Request("No image.", (), 4)]
    cold = model.answer(requests)
    passes = launches.pop("Prefix")
    assert [reply.logp for reply in model.answer(requests)] == [reply.logp for reply in cold]
    assert launches["Prefix"] == passes - 1
    assert_as_when_read_whole(tiny, requests, cold)


def test_only_what_is_new_is_read_and_a_kept_opening_changes_no_digit(model, launches):
    later = [asked(LATER, OTHER, CROP), asked(LATER, OVERVIEW, CROP)]
    cold = model.answer(later)
    assert launches.pop("Prefix") == 3
    model.replace_weights(model._weights)
    model.answer([asked("Which?", OVERVIEW), asked("Which?", OTHER)])  # Each on the other's device.
    assert launches.pop("Prefix") == 2
    for passes in (2, 1):
        assert [reply.logp for reply in model.answer(later)] == [reply.logp for reply in cold]
        assert launches.pop("Prefix") == passes
    assert cold[0].logp != cold[1].logp


def test_a_crop_does_not_push_out_the_overview_before_it(model, launches, monkeypatch):
    model.answer([asked(LATER, OVERVIEW, CROP)])
    monkeypatch.setattr(
        model._prefixes, "_limit", limit := sum(store.currsize for store in model._prefixes._stores) - 1
    )
    stores = [cachetools.LRUCache(limit, store.getsizeof) for store in model._prefixes._stores]
    monkeypatch.setattr(model._prefixes, "_stores", stores)
    monkeypatch.setattr("oddgrid.rollout.prefixes.Prefixes._fits", lambda *_: True)
    model.answer([asked(LATER, OVERVIEW, CROP)])
    launches.clear()
    model.answer([asked("Which?", OVERVIEW)])
    assert launches["Prefix"] == 1


def test_other_pixels_or_words_before_them_are_read_anew(model, launches):
    worded = (Message("user", ("Look at this:", IMAGE, "Which?")),)
    for request in (asked("Which?", OVERVIEW), asked("Which?", OTHER), asked(worded, OVERVIEW)):
        model.answer([request])
        assert launches.pop("Prefix") == 2


def test_a_sampled_reply_does_not_depend_on_the_batches_that_it_is_decoded_with(model, launches):
    requests = [
        dataclasses.replace(request, sampling=Sampling(seed=seed))
        for seed, request in enumerate([asked("Which?", OTHER), Request("No image.", (), 4), asked("Which?", OVERVIEW)])
    ]
    together = model.answer(requests)
    assert launches["Replies"] == 1
    assert [model.answer([request])[0].tokens for request in requests] == [reply.tokens for reply in together]


@pytest.mark.parametrize(("memory", "pieces"), [(22e9, 0), (37e9, 2)])
def test_the_largest_overview_is_kept_only_on_a_card_with_room_for_it(tiny, monkeypatch, memory, pieces):
    monkeypatch.setattr("oddgrid.distributed.chips.memory", lambda device: memory)
    large = known_config("Qwen/Qwen3-VL-8B-Instruct")
    compute = dataclasses.replace(large.compute, dtype="bfloat16")
    large = dataclasses.replace(large, compute=compute, placeholders=tiny.config.placeholders)
    prompt = tiny.processor.encode("Which?", [OVERVIEW])
    tokens = np.array([0, *[large.placeholders[0]] * 16_384, 0, 0])
    overview = dataclasses.replace(prompt, tokens=tokens, tiles=(np.zeros((4096, 4096, 3), np.uint8),))
    one_card = JaxModel(large, {}, tiny.processor, STRATEGIES["pmap"](jax.devices()[:1]))
    assert len(one_card._prefixes.pieces(overview)) == pieces
