import functools
import sys
from pathlib import Path

import framework
import pytest

import warpfold as wf

sys.path.append(str(Path(__file__).parents[3] / "python"))  # For the models of those tests.

# The chips are the stand-ins' default ones.
PLACES = {
    "cuda:sm_90": ("cuda", 0),
    "nvptx:sm_80": ("cuda", 1),
    "rocm:gfx942": ("rocm", 0),
    "rocm:gfx1100": ("rocm", 1),
    "rocm:gfx1100,warp=64": ("rocm", 1),
}
gpu_at = functools.cache(framework.Gpu)


def built(target):
    try:
        wf.Target(target)
    except wf.Error as error:
        pytest.skip(str(error))
    return target


@pytest.fixture(params=PLACES)
def target(request):
    return built(request.param)


@pytest.fixture
def gpu_of_target(target):
    return gpu_at(*PLACES[target])


@pytest.fixture(params=["cuda:sm_90", "rocm:gfx1100"])
def gpu(request):
    """A device of each vendor: a first one and a second one."""
    stale = framework.counts().stale_uses
    yield gpu_at(*PLACES[built(request.param)])
    wf.synchronize()
    assert framework.counts().stale_uses == stale


@pytest.fixture
def other_gpu(gpu):
    return gpu_at(gpu.kind, 1 - gpu.index)
