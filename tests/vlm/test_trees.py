import dataclasses
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid.vlm import VLM, Compute, TokenTree, collate, score, score_tree
from oddgrid.vlm.attention import tree_attention
from oddgrid.vlm.mixers import Trees
from oddgrid.vlm.trees import count_nodes, sees
from tests.helpers import noise_image

replies = st.lists(st.integers(1, 3), min_size=1, max_size=5).map(tuple)


@given(st.lists(replies, max_size=8))
def test_a_tree_has_one_node_for_each_prefix_which_sees_only_its_ancestors(group):
    prefixes = {reply[:depth] for reply in group for depth in range(len(reply))}
    assert count_nodes(group) == len(prefixes)
    tree = jax.tree.map(lambda x: x[0], TokenTree.of([group], nodes=40, replies=8, tokens=5))
    visible = sees(np.arange(40)[:, None], np.arange(40), tree.ends)
    for reply, padded, path in zip(group, tree.replies, tree.paths, strict=False):
        assert tuple(padded[: len(reply)]) == reply
        for depth, node in enumerate(path[: len(reply)]):
            assert tree.depths[node] == depth and tuple(tree.inputs[visible[node]][1:]) == reply[:depth]
            assert np.flatnonzero(visible[node]).tolist() == path[: depth + 1].tolist()


@pytest.mark.parametrize(("seed", "depth"), [(0, 6), (1, 6), (2, None)])
def test_blocks_of_nodes_attend_as_under_the_whole_trees_mask(seed, depth, monkeypatch):
    monkeypatch.setattr("oddgrid.vlm.attention._NODE_BLOCK", 7)
    monkeypatch.setattr("oddgrid.vlm.attention._CACHED_SCORES", 0)
    random = np.random.default_rng(seed)
    groups = [[tuple(random.integers(3, size=random.integers(1, 7))) for _ in range(count)] for count in (10, 3)]
    ends = TokenTree.of(groups, nodes=60, replies=10, tokens=6).ends
    ends[0] = ends[0] if depth else 60  # With no limit on depth, a single branch.
    q, (k, v) = random.normal(size=(2, 65, 4, 8)), random.normal(size=(2, 2, 65, 2, 8))
    prompt_visible, places = np.arange(5) < np.array([[5], [2]]), np.arange(60)
    mask = [
        np.hstack([np.tile(shown, (60, 1)), sees(places[:, None], places, own)])
        for shown, own in zip(prompt_visible, ends, strict=True)
    ]
    expected = jax.nn.dot_product_attention(q[:, 5:], k, v, mask=np.stack(mask)[:, None])
    found = jax.jit(tree_attention, static_argnames="depth")(q, k, v, prompt_visible, ends, depth=depth)
    np.testing.assert_allclose(found[:, 5:], expected, atol=1e-5)


def test_the_work_of_a_tree_of_short_branches_grows_in_step_with_its_nodes():
    def largest_product(replies):
        q, ends = jnp.zeros((1, 8 + 16 * replies, 1, 8)), jnp.zeros((1, 16 * replies), int)
        program = jax.jit(functools.partial(tree_attention, depth=16)).lower(q, q, q, np.ones((1, 8), bool), ends)
        return max(map(int, re.findall(r"dot_general.*-> tensor<[\dx]*?(\d+)xf32>", program.as_text())))

    assert largest_product(64) == largest_product(512) == 8 + 16 + 256


def alone(model, batch, row, reply):
    """One whole causal sequence, with the prompt repeated in it and no padding."""
    length = int(batch.lengths[row])
    embedded, deepstack = model.embed(batch)
    inputs = jnp.concatenate([batch.last_token[row, None], reply[:-1]])
    x = jnp.concatenate([embedded[row, :length], model.decoder.embed(inputs)])
    later = np.repeat(batch.last_position[row] + np.arange(len(reply))[:, None], 3, axis=1)
    positions = np.concatenate([batch.positions[row, :length], later])

    def causal(q, k, v, *_):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    with mock.patch("oddgrid.vlm.mixers.tree_attention", causal):
        hidden = model.decoder.in_trees(
            x[None], positions[None], Trees(None, None, None, 0, 0), deepstack[:, row, None, :length]
        )
    return model.log_probabilities(hidden[0, length:], 1.0)[jnp.arange(len(reply)), reply]


GROUPS = [
    [(9, 8, 7, 6, 2), (9, 8, 30, 2), (9, 8, 7, 6, 2), (9, 8)],
    [(40, 2), (9, 50, 51, 52, 2), (2,), (9, 50, 60)],
]


@pytest.fixture(scope="module")
def expected(tiny):
    turns = [
        ("Which one is odd?", [noise_image(40, 16)]),
        ("And here?", [noise_image(16, 24, 1), noise_image(8, 8, 2)]),
    ]
    model, batch = tiny.model(), collate([tiny.processor.encode(*turn) for turn in turns], tiny.config)
    batch, tree = dataclasses.replace(batch, images=jax.device_put(batch.images)), TokenTree.of(GROUPS, 11, 4, 5)
    weights = np.random.default_rng(0).normal(size=(2, 4, 5)) * (tree.replies > 0)

    def each_alone(model):
        return jnp.stack([jax.lax.map(functools.partial(alone, model, batch, n), tree.replies[n]) for n in (0, 1)])

    def values_and_gradients(scorer, model):
        logp, back = jax.vjp(scorer, model)
        return jnp.where(weights != 0, logp, 0), back(np.float32(weights))[0].weights()

    run = jax.jit(values_and_gradients, static_argnums=0)
    return model, batch, tree, run, run(each_alone, model)


@pytest.mark.parametrize("how", ["tree", "tree in blocks", "array"])
def test_tree_scoring_equals_scoring_each_reply_alone_in_value_and_gradient(expected, monkeypatch, how):
    model, batch, tree, run, (values, gradients) = expected
    if how == "tree in blocks":
        monkeypatch.setattr("oddgrid.vlm.attention._NODE_BLOCK", 4)
        monkeypatch.setattr("oddgrid.vlm.scoring.LOGIT_BLOCK", 3)
        model = VLM.with_weights(dataclasses.replace(model.config, compute=Compute(remat=True)), model.weights())
    found, found_gradients = run(
        lambda model: (score(model, batch, tree.replies) if how == "array" else score_tree(model, batch, tree))[0],
        model,
    )
    np.testing.assert_allclose(found, values, atol=1e-4)
    for name, gradient in gradients.items():
        assert np.abs(gradient).max() > 0, name
        np.testing.assert_allclose(found_gradients[name], gradient, atol=1e-4 * np.abs(gradient).max(), err_msg=name)


def test_entropy_has_a_gradient(tiny):
    prompts, weights = collate([tiny.processor.encode("Which?")], tiny.config), tiny.weights()

    def entropy(scale):
        scaled = weights | {"decoder.norm.scale": scale * weights["decoder.norm.scale"]}
        return score(VLM.with_weights(tiny.config, scaled), prompts, jnp.array([[[7, 8]]]))[1].sum()

    value_and_slope = jax.jit(jax.value_and_grad(entropy))
    (above, _), (_, slope), (below, _) = map(value_and_slope, (1.05, 1.0, 0.95))
    assert slope < 0 and float(slope) == pytest.approx(float(above - below) / 0.1, rel=0.02)
