"""Whole models in transformers: the memory that quantising on load takes, and the speed of converted ones."""

import copy
import ctypes
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from candidates import require
from convert import resident_bytes
from record import RECIPES, Row, Rows
from session import EAGER, GRAPHS, HOST, Benchmark, Call, Session, regrouped

import gemm_backends as gb

RECIPE = "blockwise"
_SMALL = {"vocab_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
LOADED = {
    "Llama, 0.1 GB": ("llama", _SMALL | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3}),
    "Llama, 1 GB": ("llama", _SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 9}),
    "Qwen3-MoE, 1 GB": (
        "qwen3_moe",
        _SMALL | {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_hidden_layers": 9},
    ),
}
# Qwen3-30B-A3B has 48 such layers.
QWEN3_30B = {"vocab_size": 151_936, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
QWEN3_30B |= {"norm_topk_prob": True, "num_hidden_layers": 4}
# Llama-3-8B has 32.
LLAMA_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 8}
ALLOWED_ERROR = 0.5  # of the logits beside BF16's. Random layers magnify FP8's, and unrelated logits are at 1.4
CONTEXT = 256  # tokens in the cache at a decode step


def random_model(kind: str, sizes: dict[str, Any], device: torch.device | str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16).eval()


def sharing_parameters(model: Any) -> Any:
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def load_peak(folder: str, first: str) -> Row:
    """Of resident memory, above that of the process before the load. Loading `first` does the imports."""
    from gemm_backends.integrations.transformers import from_pretrained

    from_pretrained(first, RECIPE)
    ctypes.CDLL(None).malloc_trim(0)  # or the load would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident_bytes("VmRSS")
    model = from_pretrained(folder, RECIPE)
    peak, held = resident_bytes("VmHWM") - before, model.get_memory_footprint()
    sizes = [2 * each.numel() for each in model.parameters()]
    row = {"BF16 MB": sum(sizes), "FP8 MB": held, "largest tensor MB": max(sizes), "peak MB": peak}
    return {name: size / 1e6 for name, size in row.items()} | {"wide tensors over FP8": (peak - held) / max(sizes)}


def in_a_new_process(session: Session, case: tuple[str, dict[str, Any]]) -> Row:
    kind, sizes = case
    least = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as first:
        random_model(kind, sizes, "cpu").save_pretrained(folder)
        random_model(kind, sizes | least | {"vocab_size": 128}, "cpu").save_pretrained(first)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(load_peak, (folder, first))


def prompt(model: Any, tokens: int) -> Call:
    """It fills a cache, as in `generate`. With none, transformers waits for the GPU to look for packed sequences."""
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    return functools.partial(model, ids.to(model.device), use_cache=True, logits_to_keep=1)


def decode_step(model: Any, rows: int, masked: bool = True) -> Call:
    """Always at the last place in a static cache, however often it is replayed. So a mask hides nothing.

    Given one, as it is under `generate`, transformers' attention copies the cache for each group of heads.
    """
    from transformers import AttentionInterface, StaticCache

    if not masked:  # it makes no mask for a name that it does not know
        AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
        model = sharing_parameters(model)
        model.config._attn_implementation = "unmasked"
    ids = torch.randint(model.config.vocab_size, (rows, CONTEXT), generator=torch.Generator().manual_seed(0))
    cache, last = StaticCache(model.config, max_cache_len=CONTEXT), ids[:, -1:].to(model.device)
    places = torch.full_like(last, CONTEXT - 1)
    mask = torch.ones(rows, 1, 1, CONTEXT, dtype=torch.bool, device=model.device) if masked else None
    shape = (rows, model.config.num_key_value_heads, CONTEXT - 1, model.config.head_dim)
    seeded = torch.Generator(model.device).manual_seed(0)
    for layer in range(model.config.num_hidden_layers):
        cache.update(*torch.randn(2, *shape, dtype=model.dtype, device=model.device, generator=seeded), layer)
    lengths = [layer.cumulative_length for layer in cache.layers]

    def step() -> torch.Tensor:
        logits = model(last, attention_mask=mask, position_ids=places, past_key_values=cache).logits
        torch._foreach_sub_(lengths, 1)
        return logits

    return step


@torch.no_grad()
def speed(session: Session, case: tuple[dict[str, Any], int, bool]) -> Row:
    """`batched_mm` copies an expert for each token, so it only decodes. `eager` waits for the GPU, so has no graph."""
    sizes, rows, decodes = case
    wide = random_model("qwen3_moe", sizes, session.device)
    ours = gb.nn.convert(copy.deepcopy(wide), RECIPE, inference=True)
    make = decode_step if decodes else prompt

    def through(implementation: str, call: Call) -> object:
        wide.config._experts_implementation = implementation
        return call()

    names = ("grouped_mm", "batched_mm" if decodes else "eager")
    calls = {f"BF16 {name}": functools.partial(through, name, make(wide, rows)) for name in names}
    calls[RECIPE] = make(ours, rows)
    return session.time_graphs({name: [call] for name, call in calls.items()}) if decodes else session.time_steps(calls)


@torch.no_grad()
def dense_speeds(session: Session, case: tuple[dict[str, Any], int, int]) -> Row:
    """The converted models share the wide one's embeddings and output layer."""
    sizes, tokens, batch = case
    models = {"BF16": (wide := random_model("llama", sizes, session.device))}
    for recipe in RECIPES:
        models[recipe] = gb.nn.convert(sharing_parameters(wide), recipe, inference=True)

    def timed(title: str, make: Callable[[Any, int], Call], rows: int, clock: Callable[[Any], Row]) -> Row:
        calls = {name: make(model, rows) for name, model in models.items()}
        wanted, *found = (getattr(result := call(), "logits", result).float() for call in calls.values())
        for recipe, logits in zip(RECIPES, found, strict=True):
            error = float((logits - wanted).norm() / wanted.norm())
            require(error <= ALLOWED_ERROR, f"{title} in {recipe}", error)
        return {f"{title}: {name}": time for name, time in clock(calls).items()}

    def in_graphs(calls: dict[str, Call]) -> Row:
        return session.time_graphs({name: [call] for name, call in calls.items()})

    return (
        timed(f"a prompt of {tokens} tokens", prompt, tokens, session.time_steps)
        | timed("a decode step", decode_step, 1, in_graphs)
        | timed(f"a decode step of {batch} sequences", decode_step, batch, in_graphs)
        | timed("the same with no mask", functools.partial(decode_step, masked=False), batch, in_graphs)
        | timed("a decode step in eager mode", decode_step, 1, functools.partial(session.time_host, repeats=3))
    )


def with_speeds(rows: Rows) -> Rows:
    return {
        title: row | {"speed": min(time for name, time in row.items() if name != RECIPE) / row[RECIPE]}
        for title, row in rows.items()
    }


load_memory = Benchmark(
    "peak resident memory", LOADED, in_a_new_process, needs=("transformers",), rehearsed=False, on_cpu=True
)
moe_model = Benchmark(
    f"the prompt: {EAGER}; decoding: {GRAPHS}",
    {
        "a prompt of 4096 tokens": (QWEN3_30B, 4096, False),
        "a decode step": (QWEN3_30B, 1, True),
        "a decode step of 16 sequences": (QWEN3_30B, 16, True),
    },
    speed,
    with_speeds,
    ("transformers",),
)
dense_model = Benchmark(
    f"the prompt: {EAGER}; decoding: {GRAPHS}; the eager step, in which the GPU waits: {HOST}",
    {"Llama-3-8B": (LLAMA_8B, 4096, 64)},
    dense_speeds,
    regrouped,
    ("transformers",),
)
