"""MXFP4 and NVFP4 weights in `linear` and `moe`, beside BF16."""

from functools import partial

import candidates
import moe
from harness.layers import LayerSize, in_rotation
from harness.peers import bf16_layer
from harness.suites import Size
from record import FOUR_BIT, Row
from session import GRAPHS, Benchmark, Session, by_size

import gemm_backends as gb

SIZES = [(m, *weight) for weight in ((4096, 7168), (28672, 4096)) for m in (1, 16, 128, 4096)]


def dense(session: Session, size: Size) -> Row:
    """Each weight is held twice, as the inputs are only enough to keep FP8 out of the cache."""
    inputs = session.inputs(size)
    timed = {"BF16": candidates.bf16(inputs)}
    for name in FOUR_BIT:
        given = [(x, gb.quantize(weight, name)) for x, weight in inputs]
        timed[name] = [partial(gb.linear, x, gb.prepare(weight)) for x, weight in given * 2]
        candidates.check_layer(f"linear in {name}", timed[name][0](), given[0][0], given[0][1].dequantize())
    return session.time_graphs(timed)


def layer(session: Session, size: LayerSize) -> Row:
    inputs = moe.layer_inputs(session, size)
    timed = {"BF16": [bf16_layer(*arguments) for arguments in in_rotation(*inputs)]}
    return session.time_graphs(timed | {name: moe.layer_calls(name, *inputs) for name in FOUR_BIT})


four_bit = Benchmark(f"{GRAPHS}; us", by_size(SIZES), dense)
four_bit_moe = Benchmark(f"{GRAPHS}; us", moe.layers_of("Qwen3-30B-A3B"), layer)
