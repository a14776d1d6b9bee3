"""A gated MLP trains as one node of autograd, unless anything could tell."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from support.blocks import MetasMlp, Mlp, Projections, assert_near
from support.layers import step
from support.operands import randn
from support.oracle import RECIPES, assert_same
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gemm_backends as gb
from gemm_backends._casts import gate as gates

F32, BF16 = torch.float32, torch.bfloat16
WIDTH, HIDDEN = 32, 48


def trained(device, recipe="rowwise", dtype=BF16, kind=Mlp, bias=True, **options):
    block = kind(**options)
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    block.gate, block.up, block.down = (torch.nn.Linear(*shape, bias) for shape in shapes)
    return gb.nn.convert(block.to(device, dtype), recipe, only="*")


def apart(block):
    return gb.nn.unfuse(copy.deepcopy(block))


def draw(device, dtype=BF16, rows=(2, 9)):
    """An input and a gradient."""
    return [randn(*rows, WIDTH, dtype=dtype, device=device) for _ in range(2)]


def is_fused(result):
    return result.grad_fn.name() == "_MlpBackward"


def assert_all_same(found, wanted):
    for got, same in zip(found, wanted, strict=True):
        assert_same(got, same)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_is_that_of_the_layers(quick_gpu, recipe):
    """In float32 the gate's results differ in their last bits, and hardly a code does."""
    block, (x, grad) = trained(quick_gpu, recipe, F32), draw(quick_gpu, F32)
    assert is_fused(block(x)) and not is_fused(apart(block)(x))
    found = step(block, x, grad)
    assert_near(found, step(apart(block), x, grad), 0.01)
    assert_near(found, step(gb.nn.dequantize(copy.deepcopy(block)).double(), x.double(), grad.double()), 0.15)
    with torch.no_grad():
        assert_same(block(x), found[0])


@pytest.mark.parametrize(
    "options",
    [{"kind": MetasMlp}, {"activation": torch.nn.GELU}, {"activation": functools.partial(torch.nn.GELU, "tanh")}],
)
def test_each_gate(quick_gpu, options):
    block, (x, grad) = trained(quick_gpu, dtype=F32, bias=False, **options), draw(quick_gpu, F32)
    assert is_fused(block(x))
    assert_near(step(block, x, grad), step(apart(block), x, grad), 0.01)


def test_autocast(quick_gpu):
    block, x, grad = trained(quick_gpu, dtype=F32), draw(quick_gpu, F32)[0], draw(quick_gpu)[1]
    with torch.autocast(quick_gpu, BF16):
        assert is_fused(block(x))
        found, wanted = step(block, x, grad), step(apart(block), x, grad)
    assert [each.dtype for each in found] == [BF16] + [F32] * 7
    assert_near(found, wanted, 0.05)


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_any_one_gradient_alone(quick_gpu, recipe):
    block, (x, grad) = trained(quick_gpu, recipe), draw(quick_gpu)
    _, *wanted = step(block, x, grad)
    block.requires_grad_(False)
    assert block(x).grad_fn is None
    for tensor, same in zip((x, *block.parameters()), wanted, strict=True):
        tensor.requires_grad_()
        result = block(x)
        assert is_fused(result)
        assert_same(torch.autograd.grad(result, tensor, grad)[0], same)
        tensor.requires_grad_(False)


def test_tied_weights_and_strided_tensors(quick_gpu):
    block = trained(quick_gpu, dtype=F32)
    block.up.weight = block.gate.weight
    x, grad = (each.transpose(0, 1) for each in draw(quick_gpu, F32))
    assert is_fused(block(x))
    assert_near(step(block, x, grad), step(apart(block), x, grad), 0.01)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
def test_one_row_or_none(quick_gpu, rows):
    block, given = trained(quick_gpu, dtype=F32), draw(quick_gpu, F32, rows)
    assert_near(step(block, *given), step(apart(block), *given), 0.01)


def test_the_kernels_and_a_retained_graph(any_gpu):
    block, (x, grad) = trained(any_gpu, "tensorwise", F32), draw(any_gpu, F32, (16,))
    result, inputs = block(x.requires_grad_()), (x, *block.parameters())
    first = torch.autograd.grad(result, inputs, grad, retain_graph=True)
    assert_all_same(torch.autograd.grad(result, inputs, grad), first)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(result, inputs, grad)
    exact = gb.nn.dequantize(copy.deepcopy(block)).double()
    assert_near((result, *first), step(exact, x.double(), grad.double()), 0.15)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "saved-tensor hooks", "default device"])
def test_wrappers_keep_the_bits(quick_gpu, how):
    block, (x, grad) = trained(quick_gpu), draw(quick_gpu)
    wanted = step(block, x, grad)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with {"saved-tensor hooks": hooks, "default device": torch.device(quick_gpu)}.get(how, contextlib.nullcontext()):
        x.requires_grad_()
        result = block(x) if "hooks" in how else checkpoint(block, x, use_reentrant=how == "reentrant")
    result.backward(grad)
    assert_all_same((result.detach(), x.grad, *(each.grad for each in block.parameters())), wanted)


@pytest.mark.parametrize("mode", [functools.partial(FlopCounterMode, display=False), BaseTorchFunctionMode])
@pytest.mark.parametrize("covered", ["forward", "backward"])
def test_a_mode_over_one_pass_of_a_checkpoint(quick_gpu, mode, covered):
    block, (x, grad) = trained(quick_gpu, dtype=F32), draw(quick_gpu, F32)
    with mode() if covered == "forward" else contextlib.nullcontext():
        result = checkpoint(block, x.requires_grad_(), use_reentrant=False)
    with mode() if covered == "backward" else contextlib.nullcontext():
        result.backward(grad)
    assert is_fused(result) == (covered == "backward")
    assert_near((result, x.grad, *(each.grad for each in block.parameters())), step(block, x, grad), 0.01)


@pytest.mark.parametrize("name", ["down", "act"])
@pytest.mark.parametrize("covered", ["forward", "backward"])
def test_a_hook_over_one_pass_of_a_checkpoint(quick_gpu, name, covered):
    block, (x, grad) = trained(quick_gpu, dtype=F32), draw(quick_gpu, F32)
    hook = functools.partial(getattr(block, name).register_forward_hook, lambda *_: None)
    with hook() if covered == "forward" else contextlib.nullcontext():
        result = checkpoint(block, x.requires_grad_(), use_reentrant=False)
    with hook() if covered == "backward" else contextlib.nullcontext():
        result.backward(grad)
    assert_near((result, x.grad, *(each.grad for each in block.parameters())), step(block, x, grad), 0.01)


@pytest.mark.parametrize("kind", ["mlp", "layer", "experts"])
def test_a_tangent_is_refused_with_frozen_weights_too(quick_gpu, kind):
    block, (x, _) = trained(quick_gpu, dtype=F32).requires_grad_(False), draw(quick_gpu, F32)
    experts = gb.nn.Experts(2, WIDTH, HIDDEN, recipe="rowwise", device=quick_gpu).requires_grad_(False)
    routing = x.new_zeros(*x.shape[:-1], 1, dtype=torch.int64), x.new_ones(*x.shape[:-1], 1)
    call = {"mlp": block, "layer": block.gate, "experts": lambda x: experts(x, *routing)}[kind]
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x carries a forward-mode tangent"):
        call(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.parametrize("how", ["selective", "compiled"])
def test_tracers_see_the_layers(quick_gpu, how):
    block, given = trained(quick_gpu), draw(quick_gpu)
    contexts = functools.partial(create_selective_checkpoint_contexts, list(gb.nn.functional.PRODUCTS))
    call = functools.partial(checkpoint, block, use_reentrant=False, context_fn=contexts)
    call = call if how == "selective" else torch.compile(block, fullgraph=True, backend="eager")
    assert_all_same(step(block, *given, call), step(apart(block), *given))


@pytest.mark.parametrize("name", ["gate", "up", "down", "act", None])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_hook_runs(quick_gpu, monkeypatch, name, kind):
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)  # which outlasts its hook
    block, given, seen = trained(quick_gpu), draw(quick_gpu), []
    owner, prefix = (getattr(block, name), "register") if name else (modules, "register_module")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda module, *_: seen.append(module)):
        step(block, *given)
    assert len(seen) == (1 if name else 5) and is_fused(block(given[0]))


class Tagged(torch.Tensor):
    pass


CHANGES = {
    "recipe": lambda block: setattr(block.down, "recipe", "mxfp8"),
    "backend": lambda block: setattr(block.up, "backend", "reference"),
    "activation": lambda block: setattr(block, "act", torch.nn.Tanh()),
    "forward": lambda block: setattr(block.up, "forward", block.gate.forward),
    "adapter": lambda block: setattr(block, "up", torch.nn.Sequential(block.up, torch.nn.Tanh())),
    "parametrization": lambda block: torch.nn.utils.parametrize.register_parametrization(
        block.gate, "weight", torch.nn.Tanh()
    ),
    "subclass": lambda block: block.up._parameters.update(bias=block.up.bias.as_subclass(Tagged)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_would_differ_runs_as_written(quick_gpu, change):
    block, x = trained(quick_gpu), draw(quick_gpu)[0]
    CHANGES[change](block)
    assert not is_fused(result := block(x))
    assert torch.equal(result, Mlp.forward(block, x))


def test_the_cpu_runs_it_as_written():
    assert not is_fused(trained("cpu")(draw("cpu")[0]))


def test_errors_are_the_layers_own(quick_gpu):
    block, x = trained(quick_gpu), draw(quick_gpu)[0]
    for wrong, words in ((x[..., 1:], "shape"), (x[0, 0, 0], "shape"), (x.float(), "dtype"), (x.double(), "dtype")):
        with pytest.raises((TypeError, ValueError), match=f"input.*{words}"):
            block(wrong)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(block(x).sum(), block.up.weight, create_graph=True)


def test_copies_and_conversions(quick_gpu, gemms):
    block, x = trained(quick_gpu), draw(quick_gpu)[0]
    assert isinstance(block, Mlp) and list(block.state_dict()) == list(Mlp(bias=True).state_dict())
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert is_fused(twin(x)) and torch.equal(twin(x), block(x))
    assert type(apart(block)) is type(gb.nn.dequantize(copy.deepcopy(block))) is Mlp
    assert type(gb.nn.convert(Projections(), "rowwise", only="*")) is Projections
    assert type(gb.nn.convert(Mlp(), "rowwise", only=("gate", "up"))) is Mlp
    gb.nn.convert(block, "rowwise", inference=True, only="*", activations="none")
    with torch.no_grad():
        assert len(gemms(block, x)[1]) == 2


def test_warmup_reaches_the_gates_kernels(quick_gpu, monkeypatch):
    block, seen, ran = trained(quick_gpu), set(), gates._ran
    monkeypatch.setattr(gates, "_ran", lambda name, *rest: seen.add(name) or ran(name, *rest))
    gb.warmup(quick_gpu, model=block, max_rows=1)
    assert seen == {"gate_kernel", "gate_backward_kernel"} and block.up.weight.grad is None


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_takes_no_more_memory_than_the_layers(recipe):
    block, peaks = Mlp(), []
    shapes = (1024, 3584), (1024, 3584), (3584, 1024)
    block.gate, block.up, block.down = (torch.nn.Linear(*shape, False, "cuda", BF16) for shape in shapes)
    gb.nn.convert(block, recipe, only="*")
    given = [randn(4096, 1024, dtype=BF16, device="cuda") for _ in range(2)]
    for model in (block, apart(block)):
        for _ in range(4):
            torch.cuda.reset_peak_memory_stats()
            step(model, *given)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"])
        peaks[-1] -= torch.cuda.memory_stats()["requested_bytes.all.current"]
    assert peaks[0] <= peaks[1]
