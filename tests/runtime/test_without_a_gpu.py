"""What a CUDA tensor gets where it cannot be used: from a build without CUDA, or on a machine without a driver."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import attnkit

_DLPACK_CUDA = 2
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ClaimsToBeOnAGpu:
    """Host memory that DLPack describes as cuda:0's."""

    def __init__(self, array):
        self.array, self.flags = array, array.flags

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        # A DLTensor starts with its data pointer, and then its device type.
        ctypes.c_int.from_address(_get_pointer(capsule, b"dltensor") + 8).value = _DLPACK_CUDA
        return capsule


def test_a_cuda_tensor_is_told_why_it_cannot_be_used():
    if len(attnkit.devices()) > 1:
        pytest.skip("there is a GPU")
    x, out = np.ones((2, 8), np.float32), np.zeros((2, 8), np.float32)
    with pytest.raises((attnkit.ArgumentError, attnkit.DeviceError)) as caught:
        attnkit.hadamard(ClaimsToBeOnAGpu(x), out=ClaimsToBeOnAGpu(out))
    without_cuda = isinstance(caught.value, attnkit.ArgumentError)
    assert caught.match("x is on cuda:0.*-DATTNKIT_CUDA=ON" if without_cuda else "cuda:0 is not a GPU.*driver")
    assert not out.any()


def test_a_cuda_tensor_beside_a_host_one_is_refused():
    x = np.ones((2, 8), np.float32)
    with pytest.raises(attnkit.ArgumentError, match="out is on cuda:0"):
        attnkit.hadamard(x, out=ClaimsToBeOnAGpu(x.copy()))


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("ptxas info    : Used 168 registers", 0),
        ("ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized", 1),
        ("ptxas info    : (C7517) warpgroup.wait is injected", 1),
        ("ptxas info    : (C7520) Potential Performance Loss: wgmma.mma_async instructions are serialized", 1),
    ],
)
def test_the_build_fails_if_ptxas_slows_a_hopper_kernel(line, status):
    script = Path(__file__).parents[2] / "cmake" / "strict_ptxas.sh"
    assert subprocess.run(["sh", script, "echo", line], capture_output=True).returncode == status
