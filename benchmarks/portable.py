"""The portable kernels with plain loads, as a card without tensor descriptors runs them, beside BF16."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import candidates
import moe
from harness.layers import ALLOWED_LAYER_ERROR, LayerSize, in_rotation, layer_error
from harness.peers import bf16_layer
from harness.suites import Groups, Size
from record import RECIPES, Row
from session import GRAPHS, Benchmark, Session, label

import gemm_backends as gb
from gemm_backends._runtime import cache

PLAIN_LOADS = "architectures: {sm_90: {tensor_descriptors: false}}"
COMPARED = ("rowwise", "blockwise", "mxfp8")
PRODUCTS = {label(size): (size, None) for size in ((16, 4096, 7168), (256, 4096, 7168), (4096, 4096, 7168))}
PRODUCTS["8192x1536x2048 in 32"] = (8192, 1536, 2048), Groups(32)


@contextlib.contextmanager
def plain_loads() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (limits := Path(folder, "limits.yaml")).write_text(PLAIN_LOADS)
        stack.enter_context(mock.patch.dict(os.environ, GEMM_BACKENDS_LIMITS=str(limits)))
        stack.callback(cache.clear_all)
        cache.clear_all()
        yield


@plain_loads()
def product(session: Session, case: tuple[Size, Groups | None]) -> Row:
    size, groups = case
    offsets = groups.offsets(size[0], session.device) if groups else None
    inputs = session.inputs(size, offsets)
    timed = {"BF16": candidates.bf16(inputs, offsets)}
    multiply = partial(gb.grouped_matmul, offsets=offsets) if groups else gb.matmul
    for recipe in COMPARED:
        pairs = candidates.quantised(inputs, recipe)
        calls = [partial(multiply, a, gb.prepare(w).T, backend="triton") for a, w in pairs]
        timed[recipe] = candidates.checked(f"triton in {recipe}", calls, pairs, offsets)
    return session.time_graphs(timed)


def layer(session: Session, size: LayerSize) -> Row:
    batches, experts = moe.layer_inputs(session, size)
    timed = {"BF16": [bf16_layer(*arguments) for arguments in in_rotation(batches, experts)]}
    for recipe in COMPARED:
        given = [[gb.quantize(weight, RECIPES[recipe][1]) for weight in pair] for pair in experts]
        held = [list(map(gb.prepare, pair)) for pair in given]
        timed[recipe] = [partial(gb.moe, *each, backend="triton") for each in in_rotation(batches, held)]
        error = layer_error(timed[recipe][0](), batches[0], *given[0])
        candidates.require(error <= ALLOWED_LAYER_ERROR, f"moe on triton in {recipe}", error)
    return session.time_graphs(timed)


portable = Benchmark(f"{GRAPHS}; us", PRODUCTS, product)
portable_moe = Benchmark(f"{GRAPHS}; us", moe.layers_of("Qwen3-30B-A3B"), layer)
