"""attnkit as a DLPack consumer, against producers that have nothing but the protocol."""

import ctypes
import sys

import numpy as np
import pytest
from helpers import refused

import attnkit
from attnkit import Cache, Context

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_MAJOR_AT, _FLAGS_AT, _TENSOR_AT = 0, 24, 32  # in a DLManagedTensorVersioned
_DATA_AT, _BYTE_OFFSET_AT, _STRIDES_AT = 0, 40, 32  # in a DLTensor


class Producer:
    def __init__(self, array, device=1, edit=None):
        self._array, self._device, self._edit = array, device, edit
        self.requests, self.capsules = [], []

    def __dlpack_device__(self):
        return self._device, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.requests.append({"stream": stream, "copy": copy})
        self.capsules.append(self._array.__dlpack__(max_version=max_version))
        if self._edit:
            self._edit(_pointer_in(self.capsules[-1], b"dltensor_versioned"))
        return self.capsules[-1]


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def setting(kind, offset, value):
    return lambda start: setattr(kind.from_address(start + offset), "value", value)


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_the_protocol_alone_suffices_to_be_read_and_written(wrap):
    q, k = floats(2, 3, 4, 16, dtype=np.float16), floats(2, 9, 2, 32, dtype=np.float16)[..., ::2]
    expected = attnkit.attention(q, k, k)
    out = attnkit.attention(wrap(q), wrap(k), wrap(k))
    assert out.dtype == np.float16 and np.array_equal(out, expected)
    attnkit.attention(q, k, k, out=wrap(filled := np.zeros_like(expected)))
    assert np.array_equal(filled, expected)

    cache = Cache(wrap(np.zeros((2, 4, 1, 8), np.int8)), scale=wrap(np.zeros((2, 4, 1), np.float32)))
    attnkit.write_kv(wrap(rows := floats(2, 1, 8)), None, cache, None, slots := wrap(np.array([5, 1])))
    np.testing.assert_allclose(attnkit.read_cache(cache, slots), rows, atol=0.02)
    assert attnkit.unpad(wrap(rows), wrap(np.array([0, 1]))).tolist() == rows[1].tolist()


@pytest.mark.parametrize("flag", [1, 2], ids=["read-only", "a copy"])
def test_a_flagged_capsule_is_read_but_not_written(flag):
    x, edit = floats(2, 8), setting(ctypes.c_uint64, _FLAGS_AT, flag)
    assert np.array_equal(attnkit.hadamard(Producer(x, edit=edit)), attnkit.hadamard(x))
    with refused("out", "read-only"):
        attnkit.hadamard(x, out=Producer(out := np.zeros_like(x), edit=edit))
    assert not out.any()


def test_only_what_is_written_may_not_be_a_copy_and_the_host_has_no_stream():
    x, out = Producer(floats(2, 8)), Producer(floats(2, 8))
    attnkit.hadamard(x, out=out, context=Context(stream=77))
    assert (x.requests, out.requests) == ([{"stream": None, "copy": None}], [{"stream": None, "copy": False}])


@pytest.mark.parametrize(("stream", "asked"), [(None, 1), (0, 1), (0x7000, 0x7000)])
@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_a_producer_on_a_gpu_is_told_the_stream(wrap, stream, asked):
    x = wrap(floats(2, 8), device=2)
    attnkit.describe(attnkit.hadamard, x, out=np.zeros((2, 8), np.float32), context=Context(stream=stream))
    assert x.requests == [{"stream": asked, "copy": False if wrap is Producer else None}]


def test_a_byte_offset_counts_and_strides_may_be_left_out():
    def edit(start):
        ctypes.c_uint64.from_address(start + _TENSOR_AT + _DATA_AT).value -= 24
        ctypes.c_uint64.from_address(start + _TENSOR_AT + _BYTE_OFFSET_AT).value += 24
        ctypes.c_uint64.from_address(start + _TENSOR_AT + _STRIDES_AT).value = 0

    x = floats(3, 2, 8)
    assert np.array_equal(attnkit.hadamard(Producer(x, edit=edit)), attnkit.hadamard(x))


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_a_capsule_is_marked_used_and_its_deleter_called_even_on_a_refusal(wrap):
    x = floats(2, 8)
    producer = wrap(x)
    holders = sys.getrefcount(x)
    attnkit.hadamard(producer)
    with refused("out"):
        attnkit.hadamard(producer, out=np.zeros(3, np.float32))
    assert all('"used_dltensor' in repr(capsule) for capsule in producer.capsules)
    assert sys.getrefcount(x) == holders


def test_what_is_not_understood_is_refused():
    x = floats(2, 8)
    with refused("x", "uses DLPack 2"):
        attnkit.hadamard(Producer(x, edit=setting(ctypes.c_uint32, _MAJOR_AT, 2)))
    with refused("x", "element type"):
        attnkit.hadamard(Producer(x.astype(np.complex64)))
    with refused("x", "mask"):
        attnkit.hadamard(np.ma.masked_less(x, 0))
    with refused("x", "byte order"):
        attnkit.hadamard(x.astype(x.dtype.newbyteorder()))
    with refused("x", "no fresh DLPack capsule"):
        attnkit.hadamard(type("Broken", (), {"__dlpack__": lambda self, **_: 3})())
