"""Families of tiny cases, some of which go wrong on a device's last kernel set. This file is a sitecustomize."""

import ctypes
import itertools
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import attnkit
from attnkit import _native
from attnkit._bench import attention, suite
from attnkit._bench.case import Call, Case

sys.modules["torch"] = None  # as if it were not installed
EMULATED = hasattr(_native, "emulator_plant_hang")


def fine(device):
    return attention.gqa(device, keys=20, heads=2, kv_heads=1, width=64)


def before_each_run(act):
    def build(device):
        workload = fine(device)
        (call,) = workload.calls

        def operator(*args, context, **kwargs):
            if type(context) is attnkit.Context:  # and not one that only asks about the call
                act(kwargs, context.kernel_set == device.info.kernel_sets[-1])
            return call.operator(*args, context=context, **kwargs)

        return replace(workload, calls=[Call(operator, *call.args, **call.kwargs)])

    return build


@before_each_run
def hangs(_, planted):
    if planted:
        _native.emulator_plant_hang() if EMULATED else time.sleep(600)


@before_each_run
def faults(_, planted):
    if planted and EMULATED:
        _native.emulator_plant_fault()
    elif planted:
        raise attnkit.DeviceError("a planted fault")


@before_each_run
def crashes(_, planted):
    if planted:
        ctypes.CDLL(None).abort()


RUNS = itertools.count()


@before_each_run
def wavers(options, planted):
    """Stays within the tolerance."""
    if planted and next(RUNS) > 2:
        options["scale"] = 1.002 * 64**-0.5


def family(name, checks, cases=()):
    def listed(builds):
        return lambda _: [Case(f"{name}-{key}", build) for key, build in dict(builds).items()]

    return SimpleNamespace(__name__=name, checks=listed(checks), cases=listed(cases))


suite.FAMILIES = (
    family("bad", {"fault": faults, "hang": hangs, "after": fine}, {"race": wavers, "large": fine}),
    family("next", {"crash": crashes, "small": fine}),
)
