"""Choosing each row's next token. The settings are arrays, so that no value of them compiles anything."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

LogProbabilities = Float[Array, "rows vocabulary"]


@struct.dataclass
class Draws:
    """How each row chooses its tokens."""

    seeds: UInt32[Array, "rows 2"]  # The words of a threefry key.
    temperatures: Float[Array, " rows"]  # 0 is greedy.
    top_p: Float[Array, " rows"]

    @property
    def divisors(self) -> Float[Array, "rows 1"]:
        """Of the logits. A greedy reply's log-probabilities are those at a temperature of 1."""
        return jnp.where(self.temperatures > 0, self.temperatures, 1)[:, None]


def choose(logp: LogProbabilities, draws: Draws, counts: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """A row's token depends on its seed and on the count of its earlier tokens, and not on its batch or its device."""

    def noise(seed: UInt32[Array, " 2"], count: Int[Array, ""]) -> Float[Array, " vocabulary"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), count)
        return jax.random.gumbel(key, logp.shape[-1:], logp.dtype)

    def sample() -> Int[Array, " rows"]:
        nothing = jnp.full(len(logp), -jnp.inf)
        least = jax.lax.cond((draws.top_p < 1).any(), lambda: _least_in_nucleus(logp, draws.top_p), lambda: nothing)
        noisy = logp + jnp.where(draws.temperatures[:, None] > 0, jax.vmap(noise)(draws.seeds, counts), 0)
        return _argmax(jnp.where(logp >= least[:, None], noisy, -jnp.inf))

    return jax.lax.cond((draws.temperatures > 0).any(), sample, lambda: _argmax(logp))


def _least_in_nucleus(logp: LogProbabilities, top_p: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """The least log-probability among the fewest likeliest tokens whose probabilities reach `top_p`.

    It bisects on the bits of -logp, which rise with its value. A sort would take longer, and several times the memory.
    """

    def as_logp(bits: Int[Array, " rows"]) -> Float[Array, " rows"]:
        return -jax.lax.bitcast_convert_type(bits, jnp.float32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_enough = jnp.sum(jnp.exp(logp), axis=-1, where=logp >= as_logp(middle)[:, None]) >= top_p
        return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

    infinity = jax.lax.bitcast_convert_type(jnp.full(len(logp), jnp.inf, jnp.float32), jnp.int32)
    _, high = jax.lax.fori_loop(0, 31, halve, (jnp.zeros_like(infinity), infinity))
    return jnp.where(top_p < 1, as_logp(high), -jnp.inf)


def _argmax(x: LogProbabilities) -> Int[Array, " rows"]:
    """On a CPU, XLA vectorises two plain reductions, but not `argmax` nor anything that it fuses into one."""

    def by_reductions(x: Array) -> Array:
        x, size = jax.lax.optimization_barrier(x), x.shape[-1]
        return jnp.where(x < x.max(axis=-1, keepdims=True), size, jnp.arange(size)).min(axis=-1)

    return jax.lax.platform_dependent(x, cpu=by_reductions, default=functools.partial(jnp.argmax, axis=-1))
