"""How each kind of device is timed, and the probes that measure its ceilings."""

import ctypes
import functools
import gc
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from .. import _native
from .._types import DeviceError
from .device import Device

Run: TypeAlias = Callable[[], Any]


@dataclass(frozen=True)
class Probe:
    run: Run
    amount: float
    """The bytes that one run moves, or its operations."""


class Machine(ABC):
    read: Probe
    """Reads several times as much as the caches hold, so it also empties them."""
    copy: Probe

    def __init__(self, device: Device, threads: int) -> None:
        self.device = device
        self.threads = device.threads = threads

    @abstractmethod
    def multiply(self, kernel_set: str, int8: bool) -> Probe | None:
        """Multiplies at the peak rate that a kernel set may reach. A GPU needs cuBLAS for that."""

    @abstractmethod
    def record(self, run: Callable[[int | None], None]) -> Run:
        """What to time for our calls, which `run` makes on the stream that it is given."""

    @abstractmethod
    def record_peer(self, run: Run) -> Run: ...

    @abstractmethod
    def seconds(self, run: Run) -> float: ...


def _cache_bytes() -> int:
    """All the caches of this machine together, where Linux lists them."""
    caches = {
        (index.name, (index / "shared_cpu_list").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size")
        if (index := size.parent)
    }
    return sum(caches.values())


class Cpu(Machine):
    def __init__(self, device: Device, threads: int) -> None:
        super().__init__(device, threads or _native.bench.cpu_threads())
        memory = device.normal((max(3 * _cache_bytes(), 256 << 20) // 2,))
        start, size = memory.ctypes.data, memory.nbytes
        self._memory = memory
        reads = [functools.partial(_native.bench.cpu_read, start, size, self.threads, streams) for streams in (1, 2, 8)]
        self.read = self._best([Probe(read, size) for read in reads])
        self.copy = Probe(lambda: _native.bench.cpu_copy(start + size // 2, start, size // 2, self.threads), size)
        self._fastest = functools.cache(self._find_fastest)

    def _find_fastest(self, kernel_set: str, int8: bool) -> Probe:
        probes = []
        for instruction in _native.bench.cpu_instructions(kernel_set, int8):
            run = functools.partial(_native.bench.cpu_multiply, instruction, self.threads)
            probes.append(Probe(run, run()))
        return self._best(probes)

    def _best(self, probes: list[Probe]) -> Probe:
        return max(probes, key=lambda probe: probe.amount / min(self.seconds(probe.run) for _ in range(5)))

    def multiply(self, kernel_set: str, int8: bool) -> Probe:
        return self._fastest(kernel_set, int8)

    def record(self, run: Callable[[int | None], None]) -> Run:
        return functools.partial(run, None)

    def record_peer(self, run: Run) -> Run:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)
        return run

    def seconds(self, run: Run) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing GPU memory would end a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclass(frozen=True)
class _Replay:
    graph: Any
    source: object  # owns the memory that the graph uses
    result: Any = None

    def __call__(self) -> Any:
        self.graph.replay()
        return self.result


class Gpu(Machine):
    """Everything is timed on the default stream, which torch's graphs replay on too."""

    _SIDE = 8192  # of the matrices that cuBLAS multiplies

    def __init__(self, device: Device, threads: int) -> None:
        super().__init__(device, threads)
        memory = device.normal((min(1 << 30, _native.bench.gpu_facts(device.index)["memory"] // 4) // 2,))
        start, size = memory.address, memory.nbytes
        self._memory = memory
        self._stopwatch = _native.bench.Stopwatch()
        self.read = Probe(lambda: _native.bench.gpu_read(start, size), size)
        self.copy = Probe(lambda: _native.bench.gpu_copy(start + size // 2, start, size // 2), size)
        self._product = functools.cache(self._make_product)

    @functools.cached_property
    def _cublas(self) -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
        """Loaded here, so that the library itself does not depend on it."""
        name = f"libcublas.so.{_native.bench.CUDA_MAJOR}"
        for path in (name, f"{_native.bench.CUDA_LIBRARIES}/{name}"):  # the first is torch's, if torch is loaded
            with suppress(OSError):
                library = ctypes.CDLL(path)
                break
        else:
            return None
        handle = ctypes.c_void_p()
        if status := library.cublasCreate_v2(ctypes.byref(handle)):
            raise DeviceError(f"cublasCreate gave status {status}")
        return library, handle

    def _make_product(self, int8: bool) -> Probe | None:
        if self._cublas is None or self._memory.nbytes < 4 * self._SIDE**2:
            return None
        library, handle = self._cublas
        side = self._SIDE
        # cudaDataType of the factors and of the product, cublasComputeType_t, and the type of alpha and beta
        factors, product, compute, scalar = (3, 10, 72, ctypes.c_int32) if int8 else (14, 14, 68, ctypes.c_float)
        a, b, one, zero = self._memory.address, self._memory.address + 2 * side * side, scalar(1), scalar(0)
        c = self.device.empty((side, side), "int32" if int8 else "bfloat16")

        def run() -> None:
            transposed, as_stored, default_algorithm = 1, 0, -1
            if status := library.cublasGemmEx(
                *(handle, transposed, as_stored, side, side, side, ctypes.byref(one)),
                *(ctypes.c_void_p(a), factors, side, ctypes.c_void_p(b), factors, side, ctypes.byref(zero)),
                *(ctypes.c_void_p(c.address), product, side, compute, default_algorithm),
            ):
                raise DeviceError(f"cublasGemmEx gave status {status}")

        run()
        return Probe(run, 2 * side**3)

    def multiply(self, kernel_set: str, int8: bool) -> Probe | None:
        return self._product(int8)

    def record(self, run: Callable[[int | None], None]) -> Run:
        with _no_collection():
            graph = _native.bench.Graph(run)
        return _Replay(graph, run)

    def record_peer(self, run: Run) -> Run:
        import torch

        # Not torch.cuda.graph, which collects garbage and empties the allocator each time.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device.index)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), _no_collection():
            run()
            graph.capture_begin()
            try:
                result = run()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return _Replay(graph, run, result)

    def seconds(self, run: Run) -> float:
        self._stopwatch.start()
        run()
        return float(self._stopwatch.stop())


def open_machine(device: Device, threads: int) -> Machine:
    return (Gpu if device.type == "cuda" else Cpu)(device, threads)
