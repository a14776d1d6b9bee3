"""`moe` on real models' layers beside eager BF16, its peak memory, and a dense SwiGLU MLP beside compiled BF16."""

from functools import partial

import torch
from candidates import require
from compare import Noise
from harness.layers import (
    ALLOWED_LAYER_ERROR,
    LAYERS,
    LayerSize,
    Routed,
    in_rotation,
    layer_error,
    random_experts,
    random_tokens,
)
from harness.peers import bf16_layer
from harness.suites import Size
from harness.timing import Calls
from record import RECIPES, Row
from session import GRAPHS, Benchmark, Session, by_size
from torch import Tensor

import gemm_backends as gb

# Top k, experts, hidden size and intermediate size.
MODELS = {"Qwen3-30B-A3B": LAYERS[0][1:], "Mixtral-8x7B": (2, 8, 4096, 14336), "GLM-4.5-Air": (8, 128, 4096, 1408)}
MEGABYTE = 1e6


def layer_calls(scaling: str, batches: list[Routed], experts: list[list[Tensor]]) -> Calls:
    given = [[gb.quantize(weight, scaling) for weight in pair] for pair in experts]
    calls = [partial(gb.moe, *each) for each in in_rotation(batches, [list(map(gb.prepare, pair)) for pair in given])]
    error = layer_error(calls[0](), batches[0], *given[0])
    require(error <= ALLOWED_LAYER_ERROR, f"moe in {scaling}", error)
    return calls


def layer_inputs(session: Session, size: LayerSize) -> tuple[list[Routed], list[list[Tensor]]]:
    return random_tokens(size, session.device)[: 1 if session.rehearsal else None], random_experts(size, session.device)


def measure(session: Session, size: LayerSize) -> Row:
    inputs = layer_inputs(session, size)
    timed = {"BF16": [bf16_layer(*arguments) for arguments in in_rotation(*inputs)]}
    return session.time_graphs(timed | {recipe: layer_calls(RECIPES[recipe][1], *inputs) for recipe in RECIPES})


def peak_memory(session: Session, size: LayerSize) -> Row:
    inputs, slots = layer_inputs(session, size), size.tokens * size.top_k
    row = {"FP8 intermediate and BF16 outputs": slots * (size.intermediate + 2 * size.hidden) / MEGABYTE}
    for recipe in RECIPES:
        call = layer_calls(RECIPES[recipe][1], *inputs)[0]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result_bytes = call().nbytes
        row[recipe] = (torch.cuda.max_memory_allocated() - before - result_bytes) / MEGABYTE
    return row


def bf16_mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = (x @ gate_up.T).chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up) @ down.T


def fp8_mlp(x: Tensor, gate_up: gb.ScaledTensor, down: gb.ScaledTensor, scaling: str) -> Tensor:
    return gb.linear(gb.linear(x, gate_up, gate="silu", out_scaling=scaling), down, out_dtype=x.dtype)


def mlp(session: Session, size: Size) -> Row:
    """A layer of one expert, which every token chooses."""
    batches, experts = layer_inputs(session, LayerSize(size[0], 1, 1, *size[1:]))
    calls = [(x, gate_up[0], down[0]) for x, gate_up, down, *_ in in_rotation(batches, experts)]
    compiled = torch.compile(bf16_mlp, dynamic=False, disable=not session.on_gpu)
    timed = {"BF16": [partial(compiled, *arguments) for arguments in calls]}
    for recipe, (_, weight_scaling) in RECIPES.items():
        given = [(x, *(gb.quantize(weight, weight_scaling) for weight in pair)) for x, *pair in calls]
        scaling = "mxfp8" if recipe == "mxfp8" else "1x128"
        timed[recipe] = [partial(fp8_mlp, x, *map(gb.prepare, pair), scaling) for x, *pair in given]
        error = layer_error(timed[recipe][0](), batches[0], *(gb.stack([weight]) for weight in given[0][1:]))
        require(error <= ALLOWED_LAYER_ERROR, f"the MLP in {recipe}", error)
    return session.time_graphs(timed)


def layers_of(*models: str) -> dict[str, LayerSize]:
    return {f"{name}, {each.tokens}": LayerSize(each.tokens, *MODELS[name]) for name in models for each in LAYERS}


moe = Benchmark(f"{GRAPHS}; us", layers_of("Qwen3-30B-A3B"), measure, noise=Noise(0.005))
moe_models = Benchmark(f"{GRAPHS}; us", layers_of("Mixtral-8x7B", "GLM-4.5-Air"), measure)
moe_memory = Benchmark(
    "the allocator's peak during a call, less the result; MB",
    {f"Qwen3-30B-A3B, {LAYERS[-1].tokens}": LAYERS[-1]},
    peak_memory,
    rehearsed=False,
)
swiglu_mlp = Benchmark(f"{GRAPHS}; us", by_size([(4096, 4096, 14336)]), mlp)
