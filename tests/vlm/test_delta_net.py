"""Gated DeltaNet: blocks, trees and decoding all follow the one recurrence."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm import (
    TinySize,
    TokenTree,
    collate,
    create_tiny,
    delta_rule,
    generate,
    open_pretrained,
    score,
    score_tree,
)
from tests.helpers import noise_image

GROUPS = [
    [(9, 8, 7, 6, 2), (9, 8, 30, 2), (9, 8, 7, 6, 2), (9, 8)],
    [(40, 2), (9, 50, 51, 52, 2), (2,), (9, 50, 60)],
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    create_tiny(folder, ["Which one is odd?"], TinySize(width=32, patch=8, vision_layers=1, delta_layers=2))
    return open_pretrained(folder)


def test_blocks_follow_the_rule_token_by_token():
    random = np.random.default_rng(0)
    (q, k), v = random.normal(0, 0.3, (2, 2, 150, 3, 8)), random.normal(size=(2, 150, 3, 5))
    g, beta = -random.exponential([0.01, 1, 30], (2, 150, 3)), random.uniform(size=(2, 150, 3))
    first = state = random.normal(size=(2, 3, 8, 5))
    expected = np.zeros_like(v)
    for at in range(150):
        state = np.exp(g[:, at, :, None, None]) * state
        update = beta[:, at, :, None] * (v[:, at] - np.einsum("bhkv,bhk->bhv", state, k[:, at]))
        state = state + k[:, at, :, :, None] * update[:, :, None]
        expected[:, at] = np.einsum("bhkv,bhk->bhv", state, q[:, at])
    found = jax.jit(delta_rule.in_blocks)(first, delta_rule.Inputs(q, k, v, g, beta))
    np.testing.assert_allclose(found[0], state, atol=1e-3)
    np.testing.assert_allclose(found[1], expected, atol=1e-3)


@pytest.mark.slow
def test_tree_scoring_equals_scoring_each_reply_alone_in_value_and_gradient(hybrid):
    """Alone, a reply has no sibling and its prompt no padding. The shorter prompt is shorter than the convolution."""
    long = hybrid.processor.encode("Which one is odd?", [noise_image(80, 72)])
    prompts = [
        long,
        dataclasses.replace(long, tokens=long.tokens[-3:], tiles=(), size=long.size._replace(image_tokens=0, tokens=3)),
    ]
    tree, model = TokenTree.of(GROUPS, 13, 4, 5), hybrid.model()
    weights = np.float32(np.random.default_rng(0).normal(size=(2, 4, 5)) * (tree.replies > 0))

    def each_alone(model):
        def of_prompt(prompt, replies):
            batch = jax.device_put(collate([prompt], hybrid.config))
            return jax.lax.map(lambda reply: score(model, batch, reply[None, None])[0][0, 0], replies)

        return jnp.stack(list(map(of_prompt, prompts, tree.replies)))

    def together(model):
        return score_tree(model, *jax.device_put((collate(prompts, hybrid.config), tree)))[0]

    def run(scorer):
        def total(model):
            return jnp.sum((logp := scorer(model)) * weights), logp * (weights != 0)

        gradient, logp = jax.jit(jax.grad(total, has_aux=True))(model)
        return logp, gradient.weights()

    (values, gradients), (found, found_gradients) = run(each_alone), run(together)
    np.testing.assert_allclose(found, values, atol=1e-4)
    for name, gradient in gradients.items():
        assert np.abs(gradient).max() > 0, name
        np.testing.assert_allclose(found_gradients[name], gradient, atol=1e-3 * np.abs(gradient).max(), err_msg=name)


def test_the_samplers_log_probabilities_are_the_trainers_over_500_tokens(hybrid):
    model = dataclasses.replace(hybrid, config=dataclasses.replace(hybrid.config, stop_tokens=())).model()
    turns = [("Which one is odd?", [noise_image(80, 72)]), ("And?", [])]
    prompts = collate([hybrid.processor.encode(*turn) for turn in turns], hybrid.config)
    replies = generate(model, prompts, jax.random.split(jax.random.key(0), (2, 2)), max_tokens=500)
    assert (replies.lengths == 500).all()
    np.testing.assert_allclose(jax.jit(score)(model, prompts, replies.tokens)[0], replies.logp, atol=2e-4)
