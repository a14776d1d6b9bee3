"""Forward and backward through a SwiGLU MLP beside BF16 and torchao, and the size from which FP8 pays."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from candidates import require
from compare import Noise
from harness.suites import Size
from record import RECIPES, Row
from session import EAGER, Benchmark, Session, by_size, regrouped
from torch import Tensor, nn

import gemm_backends as gb

LARGE = by_size([(8192, 4096, 14336)])  # tokens, width, hidden width
TOKENS = {(1024, 3584): (1024, 16384), (2048, 5632): (2048, 4096, 8192), (4096, 14336): (1024, 2048, 4096)}  # by widths
QUANTISATION_ERROR = 0.15  # of a gradient that has been through e5m2 twice, with some room

Step = Callable[..., tuple[Tensor, ...]]


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, device: torch.device) -> None:
        super().__init__()
        shapes = ((width, hidden), (width, hidden), (hidden, width))
        self.gate, self.up, self.down = (nn.Linear(*shape, False, device, torch.bfloat16) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def step(model: nn.Module, x: Tensor, grad: Tensor, copies_x: bool = False) -> tuple[Tensor, ...]:
    """`copies_x` gives the MLP an input that nothing else holds, as the output of a norm is."""
    return torch.autograd.grad(model(x.clone() if copies_x else x), (x, *model.parameters()), grad)


def eager_models(size: Size, device: torch.device) -> dict[str, nn.Module]:
    plain = Mlp(*size[1:], device)
    return {"BF16": plain} | {recipe: gb.nn.convert(copy.deepcopy(plain), recipe, only="*") for recipe in RECIPES}


def checked_steps(models: dict[str, nn.Module], size: Size, device: torch.device) -> dict[str, Step]:
    x, grad = torch.randn(2, *size[:2], dtype=torch.bfloat16, device=device)
    x = x.clone().requires_grad_()
    steps: dict[str, Step] = {name: partial(step, model, x, grad) for name, model in models.items()}
    wanted = steps["BF16"]()
    for name, run in steps.items():
        error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(run(), wanted, strict=True)]).max())
        require(error < QUANTISATION_ERROR, f"a gradient in {name}", error)
    return steps


def measure(session: Session, size: Size) -> Row:
    return session.time_steps(checked_steps(eager_models(size, session.device), size, session.device))


def speeds(session: Session, size: Size) -> Row:
    us = measure(session, size)
    return {"BF16 ms": us["BF16"] / 1e3} | {recipe: us["BF16"] / us[recipe] for recipe in RECIPES}


def peak_megabytes(run: Callable[[], object]) -> float:
    """Beyond the weights and the inputs."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 1e6


def compiled(session: Session, size: Size) -> Row:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch._dynamo.config.recompile_limit = 64
    eager = eager_models(size, session.device)
    models = dict(eager)
    for recipe in ("tensorwise", "rowwise"):
        config = Float8LinearConfig.from_recipe_name(recipe)
        models[f"torchao {recipe}"] = convert_to_float8_training(copy.deepcopy(eager["BF16"]), config=config)
    models = {name: torch.compile(model, fullgraph=True, dynamic=False) for name, model in models.items()}
    steps = {mode: checked_steps(own, size, session.device) for mode, own in (("eager", eager), ("compiled", models))}
    us = session.time_steps(steps["compiled"])
    row = {f"{name}: compiled ms": us[name] / 1e3 for name in models}
    for mode, own in steps.items():
        for name, run in own.items():
            row[f"{name}: {mode} MB"] = peak_megabytes(partial(run, copies_x=True))
            row[f"{name}: {mode} MB held"] = peak_megabytes(run)
    return row


training = Benchmark(f"{EAGER}; us", LARGE, measure, noise=Noise(0.01))
training_compiled = Benchmark(EAGER, LARGE, compiled, regrouped, needs=("torchao",), rehearsed=False)
training_sizes = Benchmark(
    f"{EAGER}; speed over BF16",
    by_size((tokens, *widths) for widths, counts in TOKENS.items() for tokens in counts),
    speeds,
)
