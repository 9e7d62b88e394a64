"""Log-probabilities of given replies, with each prompt and each node of its tree computed once."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from oddgrid.vlm.mixers import Trees
from oddgrid.vlm.model import VLM
from oddgrid.vlm.prompts import PromptBatch
from oddgrid.vlm.trees import TokenTree

# Logits are made for at most this many nodes of each prompt at a time. For three replies of 1,024 tokens, all of
# Qwen3-VL's would take 1.9 GB a prompt.
LOGIT_BLOCK = 256

PerToken = Float[Array, "prompts replies tokens"]


def node_states(model: VLM, prompts: PromptBatch, tree: TokenTree) -> Float[Array, "prompts nodes width"]:
    """A prompt and its tree go through the decoder as one row, so the backward pass shares them too.

    Of a tree with later turns, only the nodes that are scored are returned.
    """
    length = prompts.tokens.shape[1]
    inputs = jnp.where(tree.depths == 0, prompts.last_token[:, None], tree.inputs)
    later, in_a_row = tree.interleaved, prompts.last_position[:, None] + tree.depths
    positions = later.positions if later else jnp.repeat(in_a_row[..., None], 3, axis=-1)
    is_prompt = jnp.arange(length) < prompts.lengths[:, None]
    trees = Trees(is_prompt, tree.ends, tree.depths, tree.depth, branches=tree.replies.shape[1])
    if later:
        tokens, slots = jnp.concatenate([prompts.tokens, inputs], 1), jnp.concatenate([prompts.slots, later.slots], 1)
        embedded, deepstack = model.embed(dataclasses.replace(prompts, tokens=tokens, slots=slots))
    else:
        embedded, deepstack = model.embed(prompts)
        embedded = jnp.concatenate([embedded, model.decoder.embed(inputs)], axis=1)
    hidden = model.decoder.in_trees(embedded, jnp.concatenate([prompts.positions, positions], 1), trees, deepstack)
    return jnp.take_along_axis(hidden[:, length:], later.scored[..., None], axis=1) if later else hidden[:, length:]


def score_tree(
    model: VLM, prompts: PromptBatch, tree: TokenTree, temperature: float = 1.0
) -> tuple[PerToken, PerToken]:
    """Each reply token's log-probability, and the entropy of the distribution that it came from."""
    hidden, head = node_states(model, prompts, tree), model.decoder.whole_head()
    count, nodes, width = hidden.shape
    blocks = -(-nodes // LOGIT_BLOCK)
    size, rows = -(-nodes // blocks), jnp.arange(count)[:, None, None]

    def block(first: Array | int, hidden: Float[Array, "prompts size width"]) -> tuple[PerToken, PerToken]:
        """Zeros for the tokens that other blocks predict."""
        logp = model.log_probabilities(hidden, temperature, head)
        entropy = -jnp.sum(jnp.exp(logp) * logp, axis=-1)
        places = jnp.clip(tree.paths - first, 0, size - 1)
        own = places == tree.paths - first
        return jnp.where(own, logp[rows, places, tree.replies], 0), jnp.where(own, entropy[rows, places], 0)

    if blocks == 1:
        return block(0, hidden)
    padded = jnp.pad(hidden, ((0, 0), (0, blocks * size - nodes), (0, 0))).reshape(count, blocks, size, width)
    logp, entropy = jax.lax.map(
        jax.checkpoint(lambda each: block(*each)), (jnp.arange(blocks) * size, padded.swapaxes(0, 1))
    )
    return logp.sum(axis=0), entropy.sum(axis=0)


def score(
    model: VLM, prompts: PromptBatch, replies: Int[Array, "prompts replies tokens"], temperature: float = 1.0
) -> tuple[PerToken, PerToken]:
    """`score_tree` for replies in an array. Their padding is scored like any other token."""
    return score_tree(model, prompts, TokenTree.unshared(replies), temperature)
