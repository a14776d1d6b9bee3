"""One mixture-of-experts layer in each recipe (route, two grouped products, combine), checked against a BF16 loop.

python examples/expert_layer.py [--tokens 256] [--experts 16] [--top 2] [--backend NAME]

The FP8 layer never reads a value on the host, so it can be compiled whole, or captured in a graph.
"""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import silu

import gemm_backends as gb

# The scalings of the activations and of the weights.
RECIPES = {
    "tensorwise": ("tensorwise", "tensorwise"),
    "rowwise": ("rowwise", "rowwise"),
    "blockwise": ("1x128", "128x128"),
    "mxfp8": ("mxfp8", "mxfp8"),
}
# Rounding to e4m3 costs about 2.7%, and a result goes through six such roundings. A wrong expert would cost 100%.
ALLOWED_ERROR = 0.2
LEAST_WIDTH = 128  # in narrower layers, single tokens stray further


def route(x: Tensor, router: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each token's experts, and its shares of them."""
    logits, experts = (x.float() @ router.T).topk(top)
    return experts, logits.softmax(-1)


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return silu(gate) * up


def fp8_layer(
    x: Tensor, router: Tensor, up: gb.ScaledTensor, down: gb.ScaledTensor, top: int, scaling: str, backend: str | None
) -> Tensor:
    experts, shares = route(x, router, top)
    owners, order = experts.flatten().sort()  # a row for each pair of a token and an expert, sorted by expert
    offsets = torch.searchsorted(owners, torch.arange(len(router), device=x.device), right=True, out_int32=True)

    hidden = gb.grouped_matmul(gb.quantize(x[order // top], scaling), up.T, offsets, backend=backend)
    rows = gb.grouped_matmul(gb.quantize(swiglu(hidden), scaling), down.T, offsets, backend=backend)

    by_token = rows[order.argsort()].view(len(x), top, -1)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def bf16_layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top: int) -> Tensor:
    experts, shares = route(x, router, top)
    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(router)):
        tokens, places = torch.where(experts == expert)
        result[tokens] += swiglu(x[tokens] @ up[expert].T) @ down[expert].T * shares[tokens, places, None]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"tokens": 256, "experts": 16, "top": 2, "width": 1024, "hidden": 384}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backend", help="run on this backend only")
    arguments = parser.parse_args()
    tokens, experts, top, width, hidden = (getattr(arguments, name) for name in sizes)
    if tokens < 1 or not 1 <= top <= experts or min(width, hidden) < LEAST_WIDTH:
        parser.error(f"wanted --tokens from 1, --top from 1 to --experts, and --width and --hidden from {LEAST_WIDTH}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{tokens} tokens, {top} of {experts} experts each, on {card}")
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device=device).bfloat16()
    router = torch.randn(experts, width, device=device) / width**0.5
    up = (torch.randn(experts, 2 * hidden, width, device=device) / width**0.5).bfloat16()  # [G, N, K]
    down = (torch.randn(experts, width, hidden, device=device) / hidden**0.5).bfloat16()
    wanted = bf16_layer(x, router, up, down, top)

    for recipe, (scaling, weight_scaling) in RECIPES.items():
        weights = [gb.prepare(gb.quantize(weight, weight_scaling)) for weight in (up, down)]
        try:
            result = fp8_layer(x, router, *weights, top, scaling, arguments.backend)
        except (ValueError, gb.UnsupportedError) as refusal:
            raise SystemExit(f"error: {refusal}") from refusal
        error = float(((result - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
        plan = gb.explain(
            tokens * top, 2 * hidden, width, recipe, groups=experts, prepared=True, backend=arguments.backend
        )
        print(f"  {recipe:<11} {plan.backend:<10} the worst token is {error:.1%} from BF16")
        if not error <= ALLOWED_ERROR:
            raise SystemExit(f"error: that is more than the {ALLOWED_ERROR:.0%} that rounding explains")


if __name__ == "__main__":
    main()
