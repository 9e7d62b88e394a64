import collections
import dataclasses

import cachetools
import jax
import numpy as np
import pytest

from oddgrid.distributed.placement import STRATEGIES, Program
from oddgrid.rollout import IMAGE, JaxModel, Message, Request, Sampling
from oddgrid.vlm import ImageOptions, collate, generate, open_pretrained
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.tiny import random_weights
from tests.helpers import SMOLVLM, noise_image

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


def test_padded_batches_are_decoded_in_one_shape_however_many_prompts_were_read_in_pieces(tiny, model, monkeypatch):
    monkeypatch.setattr(model, "_batcher", dataclasses.replace(model._batcher, is_padded=True))
    join, rows = model._prefixes.join, []
    monkeypatch.setattr(model._prefixes, "join", lambda parts, count: rows.append(count) or join(parts, count))
    requests = [asked("Which?", image) for image in (OVERVIEW, OTHER, OVERVIEW)]
    assert_as_when_read_whole(tiny, requests, model.answer(requests))
    model.answer(requests[:1])
    assert rows == [4, 4]


def test_smolvlm_answers_alike_with_a_split_image_read_in_pieces_and_with_nothing_kept(launches):
    smol = open_pretrained(SMOLVLM, ImageOptions(split_images=True, image_side=64))
    decoder = dataclasses.replace(smol.config.decoder, layers=1, width=16, mlp_width=16)
    vision = dataclasses.replace(smol.config.vision, layers=1, width=24, mlp_width=16)
    config, placement = (
        dataclasses.replace(smol.config, decoder=decoder, vision=vision),
        STRATEGIES["pmap"](jax.devices()[:1]),
    )
    weights, requests = placement.put(random_weights(config, 0)), [asked("Which?", noise_image(64, 16))]
    (whole,) = JaxModel(config, weights, smol.processor, placement, prefix_bytes=0).answer(requests)
    assert launches.pop("Prefix") == 1
    (in_pieces,) = JaxModel(config, weights, smol.processor, placement).answer(requests)
    assert launches["Prefix"] > 1 and in_pieces.tokens == whole.tokens
    np.testing.assert_allclose(in_pieces.logp, whole.logp, atol=1e-4)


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
