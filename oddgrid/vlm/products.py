"""Matrix products, with what XLA's CPU backend needs to run them and their gradients well."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def _precision(x: Array) -> jax.lax.Precision | None:
    """Left to themselves, a TPU multiplies float32 in bfloat16, and a GPU in TF32."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=_precision(a))


def float32_product(subscripts: str, a: Array, b: Array) -> Array:
    """`einsum` with a float32 result, whatever the operands' dtype."""
    product = functools.partial(jnp.einsum, subscripts, precision=_precision(a), preferred_element_type=jnp.float32)
    if a.dtype == jnp.float32:
        return product(a, b)
    # On a CPU, XLA lacks a mixed product for some shapes and instruction sets. Widening first gives the same values.
    return jax.lax.platform_dependent(
        a, b, cpu=lambda a, b: product(a.astype(jnp.float32), b.astype(jnp.float32)), default=product
    )


@jax.custom_jvp
def matmul(x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "*batch outputs"]:
    """`x @ kernel`, with a faster gradient on a CPU.

    The kernel's gradient sums over the rows of both its factors. XLA's CPU backend has only a slow routine for that,
    so the narrower factor is transposed in memory first.
    """
    return jnp.matmul(x, kernel, precision=_precision(x))


@matmul.defjvp
def _matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    y, rows = matmul(x, kernel), x.reshape(-1, len(kernel))
    if len(kernel) <= kernel.shape[1]:
        own = _product("ir,io->ro", transposed(rows), dkernel)
    else:  # The backward pass transposes the cotangent of `y` here.
        own = _in_memory(_product("oi,ri->or", _in_memory(dkernel.T), rows)).T
    return y, jnp.matmul(dx, kernel, precision=_precision(x)) + own.reshape(y.shape)


def transposed(x: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """`x.T`, which on a CPU is not folded into the product that follows."""
    return _in_memory(x.T)


def _in_memory(x: Array) -> Array:
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
