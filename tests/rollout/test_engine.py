"""The engine on real programs, beside the scorer, which has no cache."""

import dataclasses

import jax
import numpy as np
import pytest

from oddgrid import UserError
from oddgrid.distributed.inference import Replicas
from oddgrid.io import terminal
from oddgrid.rollout import IMAGE, JaxModel, Message, Request, Sampling, one_question
from oddgrid.rollout.driver import stream_episodes
from oddgrid.vlm import VLM, ImageOptions, Lora, TinySize, cache, collate, create_tiny, open_pretrained, score
from oddgrid.vlm.lora import is_adapter, new_adapters
from oddgrid.vlm.tiny import random_weights
from oddgrid.vlm.unstacked import for_inference
from oddgrid.vqa import Assistant
from tests.helpers import SMOLVLM, noise_image

OVERVIEW, OTHER, CROP = noise_image(48, 32), noise_image(48, 32, 1), noise_image(32, 40, 2)
LATER = (Message("user", (IMAGE, "Which one is odd?")), Message("assistant", "Row 1"), Message("user", (IMAGE, "Now?")))
ASKED = [(LATER, (OVERVIEW, CROP)), ("Which?", (OTHER,)), ("No image.", ()), ("Which one is odd?", (OVERVIEW,))]
REQUESTS = [
    Request(*asked, 7 + 9 * n, sampling=Sampling(0.5 + n / 2, seed) if seed else None)
    for n, asked in enumerate(ASKED)
    for seed in (0, 1, 2**63)
]


@pytest.fixture(scope="module", autouse=True)
def _small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "page_tokens", lambda config: 8)
        yield


def model_of(pretrained, devices=1, shards=1, config=None, weights=None, unstacked=False, **sizes):
    """With chunks that no prompt here fits."""
    config, placement = config or pretrained.config, Replicas(jax.devices()[:devices], shards)
    weights = weights or jax.device_get(pretrained.weights())
    if unstacked:
        weights = {name: for_inference(name, weight, "float32") for name, weight in weights.items()}
    model = JaxModel(config, placement.put(weights), pretrained.processor, placement)
    model.engine.sizes = dataclasses.replace(
        model.engine.sizes, **{"rows": (4,), "chunks": (24,), "pages": 99, "busy_pages": 99} | sizes
    )
    model.engine.rows = 4
    model.engine.reset()
    return model


@pytest.fixture(scope="module")
def model(tiny):
    return model_of(tiny)


def assert_as_scored(vlm, processor, requests, replies):
    prompts = [processor.encode(request.prompt, request.images) for request in requests]
    tokens = np.array([np.resize(reply.tokens, 40) for reply in replies])[:, None]
    temperatures = np.array([request.sampling.temperature if request.sampling else 1 for request in requests])
    scored = jax.jit(score)(vlm, collate(prompts, vlm.config), tokens, temperatures[:, None, None])[0]
    for request, reply, (logp,) in zip(requests, replies, scored, strict=True):
        assert (reply.finish_reason == "stop") == (reply.tokens[-1] in vlm.config.stop_tokens)
        assert reply.finish_reason == "stop" or reply.reply_tokens == request.max_tokens
        np.testing.assert_allclose(reply.logp, logp[: reply.reply_tokens], atol=2e-4)


def tokens_of(replies):
    return [reply.tokens for reply in replies]


@pytest.fixture(scope="module")
def replies(model):
    return model.answer(REQUESTS)


def test_replies_have_the_log_probabilities_that_the_scorer_gives(tiny, replies):
    assert len(set(tokens_of(replies))) == len(REQUESTS)
    assert_as_scored(tiny.model(), tiny.processor, REQUESTS, replies)


def test_a_reply_depends_on_neither_its_batch_nor_what_the_cache_has_kept(model, replies):
    before = model.engine.usage.prefilled
    assert tokens_of(model.answer(REQUESTS[::-1])[::-1]) == tokens_of(replies)
    assert model.engine.usage.prefilled - before < 8 * len(ASKED), "only the last page of each is read again"
    model.engine.reset()
    assert [model.answer([request])[0].tokens for request in REQUESTS[::5]] == tokens_of(replies[::5])


def test_the_same_requests_give_the_same_bits(model, replies):
    model.engine.reset()
    assert [reply.logp for reply in model.answer(REQUESTS)] == [reply.logp for reply in replies]


def test_preempted_replies_go_on_as_they_would_have(tiny, replies, monkeypatch):
    monkeypatch.setattr("oddgrid.rollout.engine.scheduler._HEADROOM", 0)
    cramped = model_of(tiny, pages=14, busy_pages=14, most_pages=14)
    found = cramped.answer(REQUESTS)
    assert cramped.engine.usage.preemptions > 0 and tokens_of(found) == tokens_of(replies)
    (refused,) = cramped.answer([Request("1" * 200, (), 4)])
    assert "203 tokens, and a device's cache has room for 104. Lower --max_pixels" in refused.error
    with pytest.raises(UserError, match="has room for 104"):
        Assistant(cramped).rank("1" * 200, ["a"])


def test_a_prompt_that_the_template_refuses_fails_alone(model, replies):
    found = model.answer([REQUESTS[0], Request((Message("user", "Zoom.", tools=("{}",)),), (), 4)])
    assert found[0].tokens == replies[0].tokens and "has no tools" in found[1].error


def test_limits_temperatures_and_top_p_compile_nothing(model, replies):
    compiled = []
    with terminal._listening(compiled.append):
        (nucleus,) = model.answer([Request(*ASKED[1], 16, sampling=Sampling(0.3, 5, top_p=1e-6))])
        assert not compiled and nucleus.tokens == replies[3].tokens, "so small a nucleus is greedy"
        model.answer([Request(*ASKED[1], 1, first_token=True)])
    assert compiled == ["compiling likeliest tokens"]


def test_episodes_come_out_as_they_end_and_may_ask_the_model_meanwhile(model):
    order, episodes = [], [one_question(str(limit), "Which?", [OTHER], limit) for limit in (16, 2, 9)]
    for _, outcome in stream_episodes(episodes, model):
        order.append(outcome.id)
        assert len(order) < 3 or model.engine.is_idle
        assert model.answer([Request("Which?", (OTHER,), int(outcome.id))])[0].text == outcome.response
    assert order == ["2", "9", "16"]


def test_a_recurring_image_is_resized_once(model, monkeypatch):
    resized, tiles = [], model.processor.tiles
    monkeypatch.setattr(model.processor, "tiles", lambda image: resized.append(image) or tiles(image))
    for text in ("Which?", "Row 1?"):
        model.answer([Request(text, (OVERVIEW, CROP), 1, recurs=True)])
    assert sum(image is OVERVIEW for image in resized) == 1 and sum(image is CROP for image in resized) == 2


@pytest.mark.parametrize("tied", [False, True])
def test_replicas_that_are_sharded_by_heads_and_columns_reply_alike(tmp_path, tied):
    size = TinySize(width=32, patch=8, tied=tied, delta_layers=2 * tied)
    create_tiny(tmp_path, ["Which one is odd?"] * 2 + ["a"] * tied, size)
    base = open_pretrained(tmp_path)
    decoder = dataclasses.replace(base.config.decoder, vocabulary=300)
    config, random = dataclasses.replace(base.config, decoder=decoder, lora=Lora(2, 4)), np.random.default_rng(0)
    weights = random_weights(config, 0) | {
        k: np.float32(random.normal(0, 0.1, x.shape)) for k, x in new_adapters(config, 0).items()
    }
    assert any(map(is_adapter, weights))
    sharded = model_of(base, devices=4, shards=2, config=config, weights=weights, unstacked=True)
    held = sharded.engine._runner._decoder
    assert held["decoder.layers.up.kernel"][0].addressable_shards[0].data.shape == (32, 32)
    assert held["decoder.embedding"].addressable_shards[0].data.shape == (150, 32)
    found = sharded.answer(REQUESTS)
    assert sharded.engine._runner._cache[-1][0].addressable_shards[0].data.shape[0] == 1, "one key head on each"
    assert_as_scored(VLM.with_weights(config, jax.device_put(weights)), base.processor, REQUESTS, found)


def test_smolvlm_answers_about_a_split_image_in_chunks():
    smol = open_pretrained(SMOLVLM, ImageOptions(split_images=True, image_side=128))
    decoder = dataclasses.replace(smol.config.decoder, layers=1, width=16, mlp_width=16)
    vision = dataclasses.replace(smol.config.vision, layers=1, width=24, mlp_width=16)
    config, requests = (
        dataclasses.replace(smol.config, decoder=decoder, vision=vision),
        [Request("Which?", (OTHER,), 4)],
    )
    model = model_of(smol, config=config, weights=(weights := random_weights(config, 0)), feature_slots=10)
    found = model.answer(requests)
    assert model.engine.usage.chunks > 3
    assert_as_scored(VLM.with_weights(config, jax.device_put(weights)), smol.processor, requests, found)


def test_deltanet_runs_on_the_same_engine_with_forks_and_kept_prefixes(tmp_path):
    create_tiny(tmp_path, ["Which one is odd?"], TinySize(width=32, patch=8, delta_layers=2))
    tiny = open_pretrained(tmp_path)
    vlm, model = tiny.model(), model_of(tiny)
    cold, prefilled = model.answer(REQUESTS), model.engine.usage.prefilled
    warm = model.answer(REQUESTS)
    assert model.engine.usage.prefilled < 1.5 * prefilled
    assert_as_scored(vlm, tiny.processor, REQUESTS, cold)
    assert_as_scored(vlm, tiny.processor, REQUESTS, warm)
