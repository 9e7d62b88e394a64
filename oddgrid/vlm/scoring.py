"""Log-probabilities of given replies, with each prompt computed once for all of its replies."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from oddgrid.vlm.attention import shared_prompt_attention
from oddgrid.vlm.model import VLM
from oddgrid.vlm.prompts import PromptBatch

# Logits are made for this many tokens of each reply at a time. For three replies of 1,024 tokens, all of
# Qwen3-VL's would take 1.9 GB a prompt.
_LOGIT_BLOCK = 64

PerToken = Float[Array, "prompts replies tokens"]


def reply_states(
    model: VLM, prompts: PromptBatch, replies: Int[Array, "prompts replies tokens"]
) -> Float[Array, "prompts replies tokens width"]:
    """The hidden state that predicts each reply token.

    A prompt and its replies go through the decoder as one row, so the backward pass shares the prompt too.
    """
    count, group, tokens = replies.shape
    length = prompts.tokens.shape[1]
    first = jnp.broadcast_to(prompts.last_token[:, None, None], (count, group, 1))
    inputs = jnp.concatenate([first, replies[..., :-1]], axis=-1).reshape(count, -1)
    positions = prompts.last_position[:, None] + jnp.tile(jnp.arange(tokens), group)
    prompt_visible = jnp.arange(length) < prompts.lengths[:, None]

    def attend(q: Array, k: Array, v: Array, cache: None, _: Array) -> tuple[Array, None]:
        return shared_prompt_attention(q, k, v, prompt_visible, tokens, model.config.compute.attention), cache

    embedded, deepstack = model.embed(prompts)
    hidden, _ = model.decoder(
        jnp.concatenate([embedded, model.decoder.embed(inputs)], axis=1),
        jnp.concatenate([prompts.positions, jnp.repeat(positions[..., None], 3, axis=-1)], axis=1),
        attend,
        deepstack=deepstack,
    )
    return hidden[:, length:].reshape(count, group, tokens, -1)


def score(
    model: VLM, prompts: PromptBatch, replies: Int[Array, "prompts replies tokens"], temperature: float = 1.0
) -> tuple[PerToken, PerToken]:
    """Each reply token's log-probability, and the entropy of the distribution that it came from."""

    def block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        hidden, chosen = inputs
        logp = model.log_probabilities(hidden, temperature)
        entropy = -jnp.sum(jnp.exp(logp) * logp, axis=-1)
        return jnp.take_along_axis(logp, chosen[..., None], axis=-1)[..., 0], jax.lax.stop_gradient(entropy)

    inputs = reply_states(model, prompts, replies), replies
    if replies.shape[-1] <= _LOGIT_BLOCK:
        return block(inputs)
    by_token = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), inputs)
    logp, entropy = jax.lax.map(jax.checkpoint(block), by_token, batch_size=_LOGIT_BLOCK)
    return jnp.moveaxis(logp, 0, 2), jnp.moveaxis(entropy, 0, 2)


def likeliest_first_tokens(
    model: VLM, prompts: PromptBatch, count: int
) -> tuple[Float[Array, "prompts count"], Int[Array, "prompts count"]]:
    """Their log-probabilities and ids, best first. One pass, with no cache."""
    hidden = reply_states(model, prompts, jnp.zeros((len(prompts.tokens), 1, 1), jnp.int32))
    logp, tokens = jax.lax.top_k(model.log_probabilities(hidden[:, 0, 0], 1.0), count)
    return logp, tokens
