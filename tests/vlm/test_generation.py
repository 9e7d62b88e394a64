import dataclasses
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm import VLM, Bucket, Compute, collate, generate, open_pretrained, score
from oddgrid.vlm.attention import self_attention
from tests.helpers import noise_image

jit_score = jax.jit(score, static_argnames="temperature")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny.model()


@pytest.fixture(scope="module")
def prompts(tiny):
    return [
        tiny.processor.encode("Which one is odd?", [noise_image(40, 16)]),
        tiny.processor.encode("And here?", [noise_image(16, 24, 1), noise_image(8, 8, 2)]),
    ]


def keys(*shape):
    return jax.random.split(jax.random.key(0), shape)


def test_padding_and_batch_mates_change_nothing(model, prompts):
    replies = np.random.default_rng(0).integers(7, 200, (2, 2, 4))
    alone = jit_score(model, collate(prompts[1:], model.config), replies[1:])[0]
    padded = np.pad(replies, ((0, 0), (0, 0), (0, 3)))
    together = jit_score(model, collate(prompts, model.config, Bucket(32, 90)), padded)[0]
    np.testing.assert_allclose(together[1:, :, :4], alone, atol=1e-4)


def test_sampler_and_scorer_agree_at_any_temperature_over_several_pages(model, prompts):
    batch = collate(prompts, model.config)
    model = VLM.with_weights(dataclasses.replace(model.config, stop_tokens=(213,)), model.weights())
    replies = generate(model, batch, keys(2, 4), max_tokens=80, temperature=1.7)
    assert replies.lengths.max() == 80 and replies.lengths.min() < 80
    real = np.arange(80) < replies.lengths[..., None]
    np.testing.assert_allclose(jit_score(model, batch, replies.tokens, 1.7)[0][real], replies.logp[real], atol=1e-4)
    assert len({tuple(reply) for reply in replies.tokens.reshape(8, -1).tolist()}) == 8
    for reply, length in zip(replies.tokens.reshape(8, -1), replies.lengths.ravel(), strict=True):
        assert length == 80 or (reply[length - 1] in model.config.stop_tokens and not reply[length:].any())


def test_placeholders_are_never_sampled_even_by_a_model_that_wants_them(model, prompts):
    weights = model.weights()
    image, video = model.config.placeholders
    head = weights["decoder.head"].at[image].set(100.0).at[video].set(-100.0)  # One of them always wins.
    eager = VLM.with_weights(model.config, weights | {"decoder.head": head})
    batch = collate(prompts, model.config)
    replies = generate(eager, batch, keys(2, 4), max_tokens=80, temperature=1.7)
    assert not np.isin(replies.tokens, model.config.placeholders).any()
    forced = jit_score(eager, batch, replies.tokens.at[..., 0].set(image), 1.7)
    assert (forced[0][..., 0] < -1e8).all() and np.isfinite(forced).all()


def test_bfloat16_asks_a_cpu_for_no_mixed_product(model, prompts):
    """Which shapes XLA fails on depends on the CPU, so the whole program is read."""
    half = VLM.with_weights(dataclasses.replace(model.config, compute=Compute("bfloat16")), model.weights())
    batch, replies = collate(prompts, model.config), np.ones((2, 1, 2), np.int32)

    def both(model):
        return generate(model, batch, max_tokens=2), jax.grad(lambda model: score(model, batch, replies)[0].sum())(
            model
        )

    def mixed_products(platform):
        program = jax.jit(both).trace(half).lower(lowering_platforms=(platform,)).as_text()
        return re.findall(r"dot_general.*xbf16>.*-> tensor<\S*xf32>", program)

    assert mixed_products("cuda") and not mixed_products("cpu")


def test_sampling_settings_of_a_checkpoint_are_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    settings = {"eos_token_id": [2], "top_k": 1, "top_p": 0.1, "temperature": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert open_pretrained(folder).config == tiny.config


def test_a_prompt_is_never_cut_to_fit(model, prompts):
    with pytest.raises(ValueError, match="never truncated"):
        collate(prompts, model.config, Bucket(4, 100))


def test_text_that_spells_a_control_token_stays_text(tiny):
    prompt = tiny.processor.encode("a <|image_pad|> b <|im_end|> \ud800", [noise_image(16, 16)])
    assert (prompt.tokens == tiny.config.placeholders[0]).sum() == prompt.size.image_tokens == 4
    assert np.isin(prompt.tokens, tiny.config.stop_tokens).sum() == 1


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_long_sequences_matches_the_reference(causal):
    q = jax.random.normal(jax.random.key(0), (2, 1100, 4, 8))
    k, v = jax.random.normal(jax.random.key(1), (2, 2, 1100, 2, 8))
    segments = jnp.arange(1100) // jnp.array([[300], [700]])
    same = (segments[:, :, None] == segments[:, None, :])[:, None]
    expected = jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=causal)
    np.testing.assert_allclose(self_attention(q, k, v, causal=causal, segments=segments), expected, atol=1e-5)
