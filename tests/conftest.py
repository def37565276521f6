"""One suite for every back end: `--device` picks the device, and `backend` runs a test on each of its kernel sets."""

import os
from dataclasses import dataclass

import pytest
import torch

import attnkit

pytest.register_assert_rewrite("helpers")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # whichever library may come to import ONNX Runtime


@dataclass(frozen=True)
class Backend:
    kind: str  # cpu, cuda or emulator
    kernel_set: str

    @property
    def device(self):
        """Where tensors go. The emulator takes host memory for CUDA memory."""
        return torch.device("cuda:0" if self.kind == "cuda" else "cpu")

    @property
    def is_cuda(self):
        """Whether these are the CUDA kernels, real or emulated."""
        return self.kind != "cpu"

    def context(self, **fields):
        return attnkit.Context(kernel_set=self.kernel_set, **fields)


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda", "emulator"), default="cpu", help="the back end to test")
    parser.addoption("--kernel-set", action="append", help="test only this kernel set; may be repeated")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: small enough for the CUDA emulator, which runs only these tests")


def backends(config):
    kind, chosen = config.getoption("--device"), config.getoption("--kernel-set")
    name = "cpu" if kind == "cpu" else "cuda:0"
    found = [device.kernel_sets for device in attnkit.devices() if device.device == name]
    kernel_sets = [kernel_set for kernel_set in sum(found, ()) if not chosen or kernel_set in chosen]
    if not kernel_sets:
        raise pytest.UsageError(f"--device {kind}: no kernel set to test; this build has {attnkit.devices()}")
    return [Backend(kind, kernel_set) for kernel_set in kernel_sets]


@pytest.hookimpl(trylast=True)  # the kernel set then varies fastest, so its tests can share a reference result
def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends(metafunc.config), ids=lambda backend: backend.kernel_set)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "emulator":
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("emulated")])
        items[:] = [item for item in items if item.get_closest_marker("emulated")]


@pytest.fixture
def best_backend(request):
    """The device's first kernel set alone, for tests of what all its kernel sets share, such as validation."""
    return backends(request.config)[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
