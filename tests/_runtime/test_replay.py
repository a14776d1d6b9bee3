"""A recorded function gives the same results from other tensors, and what cannot be recorded is run as it is."""

import itertools
import random

import pytest
import torch
from support.operands import randn
from support.oracle import assert_same

import gemm_backends as gb
from gemm_backends._engine import registry
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.stored import Stored
from gemm_backends._ops.gemm import multiply
from gemm_backends._ops.replayed import replayed
from gemm_backends._runtime import recording, replay
from gemm_backends.backends._reference.backend import ReferenceBackend


def product(a, a_scale, b, b_scale):
    output = Output((len(a), len(b)), torch.bfloat16)
    operands = Stored(a, a_scale, (-1, -1)), False, Stored(b, b_scale, (-1, -1)), False
    return multiply(*operands, output, "high", "cublaslt")


def operands(device):
    a, b = (gb.quantize(randn(rows, 64, device=device), "tensorwise") for rows in (32, 48))
    return a.data, a.scale, b.data, b.scale


def runs_of(function, device, calls=5):
    """How many of the calls reached Python. Each has new values, and must give the function's own results."""
    runs = []

    def counted(_, *tensors):
        runs.append(None)
        return function(*tensors)

    for tensors in [operands(device) for _ in range(calls)]:
        for got, wanted in zip(replayed(counted, None, *tensors), function(*tensors), strict=True):
            assert got is wanted is None or (got.shape, got.stride()) == (wanted.shape, wanted.stride())
            assert got is None or torch.equal(got, wanted)
    return len(runs)


def test_views_and_missing_results_are_replayed(hopper):
    def twice(a, a_scale, b, b_scale):
        return product(a[16:], a_scale, b, b_scale).T, None, product(b, b_scale, a, a_scale)[:40]

    assert runs_of(twice, hopper) == 2


UNRECORDED = {
    "an operator": lambda *given: product(*given) * 2,
    "an operator in place": lambda *given: product(*given).neg_(),
    "a copying reshape": lambda *given: product(*given).T.reshape(-1),
    "a result at an offset": lambda *given: product(*given)[1:],
    "a given result": lambda *given: given[1],
    "a value read": lambda *given: product(*given) if given[1].item() else None,
    "a launch by another": lambda *given: recording.spoil() or product(*given),
}


@pytest.mark.parametrize("name", UNRECORDED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_work_is_never_left_out(hopper, name, mode):
    with mode():
        assert runs_of(lambda *given: [UNRECORDED[name](*given)], hopper) == 5


def test_nothing_is_recorded_beside_anothers_backend(hopper, monkeypatch):
    other = type("Other", (ReferenceBackend,), {"name": "other", "__module__": "elsewhere"})
    monkeypatch.setattr(registry, "_backends", {**registry.backends(), "other": other()})
    assert runs_of(lambda *given: [product(*given)], hopper) == 5


def test_a_tensor_from_elsewhere_is_never_recorded(hopper):
    weight = operands(hopper)[2:]
    assert runs_of(lambda *given: [product(*given[:2], *weight)], hopper) == 5


def test_tensors_that_overlap_or_lie_otherwise_are_not_confused(hopper):
    def function(_, *given):
        return [product(*given)]

    first, second = operands(hopper)[:2], operands(hopper)[:2]
    turned = second[0].T.contiguous().T, second[1]
    shifted = second[0].new_empty(32 * 64 + 1)[1:].view(32, 64).copy_(second[0]), second[1]
    for other in (first, first, second, second, turned, shifted, first):
        assert_same(replayed(function, None, *first, *other)[0], product(*first, *other))


@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_memory_only_while_one_is_idle(seed):
    draw = random.Random(seed).randrange
    buffers = [recording.Buffer(0, draw(1, 4000), steps=range(at := draw(12), at + draw(1, 4))) for _ in range(15)]
    results, temporaries = buffers[:3], buffers[3:]
    for result in results:
        result.steps = range(result.steps.start, 99)
    places, scratch_bytes = replay.pack(temporaries, results)
    sizes = [*(result.size for result in results), scratch_bytes]
    for buffer in buffers:
        host, offset = places[buffer]
        assert offset % 512 == 0 and offset + buffer.size <= sizes[host]
    for one, other in itertools.combinations(buffers, 2):
        if places[one][0] == places[other][0] and set(one.steps) & set(other.steps):
            assert not -one.size < places[one][1] - places[other][1] < other.size
    assert scratch_bytes < sum(each.size for each in temporaries)
