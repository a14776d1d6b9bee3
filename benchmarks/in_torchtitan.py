"""torchtitan's debug Llama, trained on the bytes of a text in BF16 and through our converter."""

import dataclasses
import functools
import statistics
from typing import Any

import torch
import torch.distributed.pipelining
import torch.nn.functional as F
from record import RECIPES, ROOT, Row, Rows
from session import Benchmark, Session

STEPS, SEQUENCES, LENGTH = 50, 2, 64
LAST = 10  # steps, over which the final loss is averaged

# torchtitan imports these from torch 2.15, for pipelines alone. Its models run on earlier ones.
for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(_name, None)


@functools.cache
def causal_attention() -> Any:
    """For sequences of one length. The host's own kinds need a GPU, or minutes of tuning."""
    from torchtitan.models.common.attention.attention import InnerAttention

    class CausalAttention(InnerAttention):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(InnerAttention.Config):
            length: int

        def __init__(self, config: Config) -> None:
            super().__init__()
            self.length = config.length

        def forward(self, *inputs: torch.Tensor, scale: float | None, enable_gqa: bool, **_: Any) -> torch.Tensor:
            q, k, v = (each.unflatten(0, (-1, self.length)).transpose(1, 2) for each in inputs)
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            return out.transpose(1, 2).flatten(0, 1)

    return CausalAttention


def debug_model(device: torch.device | str, length: int, layers: int | None = None, **conversion: Any) -> Any:
    """Built and initialised as the host's trainer does it, from the same seed every time."""
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config

    from gemm_backends.integrations.torchtitan import GemmBackendsConverter

    converters = [GemmBackendsConverter.Config(**conversion)] if conversion else []
    config = build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=length, converters=converters)
    config.layers = config.layers[:layers]
    for layer in config.layers:
        layer.attention.inner_attention = causal_attention().Config(length=length)
    with torch.device("meta"):
        model = config.build()
    torch.manual_seed(0)
    with torch.no_grad():
        model.to_empty(device=device).init_states(buffer_device=torch.device(device))
    return model


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    positions = torch.arange(inputs.shape[1], device=tokens.device).repeat(len(inputs))
    return F.cross_entropy(model(inputs.flatten(), positions).float(), labels.flatten())


def train(session: Session, case: tuple[str | None, int, int, int]) -> Row:
    """On the CPU, whose products have the same operands as a GPU's. The host needs a later torch than our cards had."""
    recipe, steps, sequences, length = case
    model = debug_model("cpu", length, **{"recipe": recipe} if recipe else {})
    text = torch.tensor(list((ROOT / "examples" / "texts" / "alice.txt").read_bytes())).unfold(0, length + 1, 1)
    # The optimiser's parameters stay in float32, as under FSDP's mixed precision.
    masters, halves = [each.detach().clone() for each in model.parameters()], list(model.bfloat16().parameters())
    optimizer, seeded, losses = torch.optim.AdamW(masters, 8e-4), torch.Generator().manual_seed(0), []
    for _ in range(steps):
        loss = loss_of(model, text[torch.randint(len(text), (sequences,), generator=seeded)])
        loss.backward()
        for master, half in zip(masters, halves, strict=True):
            master.grad, half.grad = half.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(halves, masters)
        losses.append(loss.item())
    return {"first loss": losses[0], "final loss": statistics.fmean(losses[-LAST:])}


def with_rises(rows: Rows) -> Rows:
    return {title: row | {"rise": row["final loss"] / rows["BF16"]["final loss"] - 1} for title, row in rows.items()}


titan_training = Benchmark(
    f"{STEPS} steps of AdamW on {SEQUENCES} x {LENGTH} tokens; the mean loss of the last {LAST}",
    {recipe or "BF16": (recipe, STEPS, SEQUENCES, LENGTH) for recipe in (None, *RECIPES)},
    train,
    with_rises,
    ("torchtitan",),
    rehearsed=False,
    on_cpu=True,
)
