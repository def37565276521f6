"""JAX arrays are read in place, and never written. .ci/packages installs JAX and runs these."""

import numpy as np
import pytest
from helpers import refused

import attnkit
from attnkit import Cache
from attnkit.reference._tolerance import expect

jax = pytest.importorskip("jax", reason="JAX is not installed")


def random(dtype, *shape):
    values = np.random.default_rng(sum(shape)).normal(size=shape) * (20 if dtype == "int8" else 1)
    return jax.device_put(values.astype(dtype), jax.devices("cpu")[0])


def integers(values):
    return jax.device_put(np.array(values, np.int32), jax.devices("cpu")[0])


@pytest.mark.parametrize(
    ("dtype", "codes"), [("float32",) * 2, ("bfloat16",) * 2, ("float16", "int8"), ("bfloat16", "float8_e4m3fn")]
)
def test_attention_reads_them_and_returns_numpy(dtype, codes):
    scale = None if dtype == codes else abs(random("float32", 2)) / 9
    caches = Cache(random(codes, 5, 16, 2, 64), scale=scale), Cache(random(codes, 5, 16, 2, 32), scale=scale)
    call = (random(dtype, 2, 6, 64), *caches, integers([[3, 1], [4, -1]]), integers([20, 7]))
    out, lse = attnkit.paged_attention(*call, return_lse=True)
    assert isinstance(out, np.ndarray) and out.dtype.name == dtype
    expect(attnkit.paged_attention, *call).check(out, lse)


def test_they_are_written_to_a_numpy_cache_but_are_not_written_to():
    k, slots = random("bfloat16", 2, 1, 8), integers([5, 2])
    cache = np.zeros((2, 4, 1, 8), "bfloat16")
    attnkit.write_kv(k, None, cache, None, slots)
    assert (cache.reshape(8, 1, 8)[[5, 2]] == np.asarray(k)).all()
    with refused("k_cache", "read-only"):
        attnkit.write_kv(k, None, random("bfloat16", 2, 4, 1, 8), None, slots)


def test_a_traced_array_is_refused_and_a_callback_serves_jit():
    x = random("float32", 3, 8)
    with refused("x"):
        jax.jit(attnkit.hadamard)(x)
    jitted = jax.jit(lambda x: jax.pure_callback(attnkit.hadamard, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    assert (np.asarray(jitted(x)) == attnkit.hadamard(x)).all()
