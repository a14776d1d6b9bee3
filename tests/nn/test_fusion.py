"""Layers that read one input share a GEMM, unless anything could tell."""

import copy
import functools
import gc
import importlib
import io
import pickle
import threading
import weakref

import pytest
import torch
from support.blocks import WIDTH, MetasMlp, Mlp, Projections, assert_near, exactly, served
from support.operands import bits, randn
from support.oracle import RECIPES, assert_same

import gemm_backends as gb

BF16 = torch.bfloat16
BLOCKS = pytest.mark.parametrize("kind", [Projections, Mlp])
GEMMS = {Projections: 1, Mlp: 2}
WIDE = {"activations": "none"}


@pytest.fixture
def gpu(quick_gpu):
    with torch.no_grad():
        yield quick_gpu


@pytest.fixture
def check(gemms, gpu):
    def run(block, count, tolerance=0.01, shape=(2, 3)):
        x = randn(*shape, WIDTH, dtype=BF16, device=gpu)
        found, inputs = gemms(block, x)
        assert_near(found, exactly(block, x), tolerance)
        assert len(inputs) == count
        return found

    return run


def first_two(block):
    return list(block.children())[:2]


@BLOCKS
@pytest.mark.parametrize("recipe", RECIPES)
def test_siblings_are_one_product(gpu, check, kind, recipe):
    block = served(kind(bias=recipe != "rowwise"), gpu, recipe, **WIDE)
    with torch.inference_mode():
        found = check(block, GEMMS[kind])
    assert all(part.is_contiguous() and part.dtype == BF16 for part in found)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (MetasMlp, 2),
        (functools.partial(Mlp, activation=torch.nn.GELU), 2),
        (functools.partial(Mlp, activation=functools.partial(torch.nn.GELU, "tanh")), 2),
        (functools.partial(Mlp, activation=torch.nn.Tanh), 3),
    ],
)
def test_other_gates(gpu, check, make, count):
    check(served(make(), gpu, **WIDE), count)


@BLOCKS
@pytest.mark.parametrize("shape", [(0,), (2, 0), (1, 1), ()])
def test_inputs_with_one_row_or_none(gpu, check, kind, shape):
    check(served(kind(), gpu, **WIDE), GEMMS[kind] if shape else 3, shape=shape)


@BLOCKS
def test_names_state_and_memory_are_the_layers_own(gpu, kind):
    wide = kind(bias=True).to(gpu, BF16)
    alone = torch.nn.ModuleDict(
        {
            name: served(copy.deepcopy(each), gpu)
            for name, each in wide.named_children()
            if name in ("q", "k", "v", "gate", "up", "down")
        }
    )
    block = served(wide, gpu)
    assert isinstance(block, kind) and repr(block).startswith(kind.__name__ + "(")
    state, wanted = block.state_dict(), alone.state_dict()
    assert list(state) == list(wanted)
    for key, entry in state.items():
        assert_same(bits(entry), bits(wanted[key]))
        assert entry.untyped_storage().nbytes() == entry.nbytes
    first, second = (layer.weight.scaled.data for layer in first_two(block))
    assert first.data_ptr() + first.nbytes == second.data_ptr()
    assert next(iter(state.values())).data_ptr() == first.data_ptr()
    assert type(gb.nn.dequantize(block)) is kind and not block._load_state_dict_post_hooks


class WritesBetween(Projections):
    def forward(self, x):
        q = self.q(x)
        x.data.mul_(2)
        return q, self.k(x)


class WritesThroughAnAlias(Projections):
    def forward(self, x):
        alias = x.view(-1)
        q = self.q(x)
        alias += 1
        return q, self.k(x)


class PassesItOn(Projections):
    def forward(self, x):
        q = self.q(x).view(torch.relu_(x).shape[0], -1)
        return q, self.k(x)


class Rebinds(Projections):
    def forward(self, x):
        x = self.k(x)
        return x, self.v(x)


class CallsEarlier(Projections):
    def early(self, x):
        self.q(x)
        x.data.mul_(2)
        return self.k(x)

    def forward(self, x):
        early = self.early(x)
        return early, self.q(x), self.k(x), self.v(x)


class Disguised(Projections):
    @functools.wraps(Projections.forward)
    def forward(self, x):
        return WritesBetween.forward(self, x)


class DoesMore(Mlp):
    def forward(self, x):
        _ = x.mul_(2)
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(
    "kind", [WritesBetween, WritesThroughAnAlias, PassesItOn, Rebinds, CallsEarlier, Disguised, DoesMore]
)
def test_an_input_that_changes_between_the_calls(gpu, kind):
    block = served(kind(), gpu, **WIDE)
    with torch.inference_mode():
        x = randn(4, WIDTH, dtype=BF16, device=gpu)
        wanted = exactly(block, x)
        assert_near(block(x), wanted)


def test_layers_that_are_called_from_outside_share_nothing(gpu):
    block, x = served(Projections(), gpu, **WIDE), randn(4, WIDTH, dtype=BF16, device=gpu)
    block.q(x), x.data.mul_(2)
    assert_near(block.k(x), exactly(block, x)[1])


def test_a_source_that_was_edited_proves_nothing(gpu, check, tmp_path, monkeypatch):
    text = "from support.blocks import Mlp\nclass Own(Mlp):\n def forward(self, x):\n  return self.down({})\n"
    (tmp_path / "edited.py").write_text(text.format("self.gate(x) + self.up(x)"))
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("edited").Own
    (tmp_path / "edited.py").write_text(text.format("self.act(self.gate(x)) * self.up(x)"))
    check(served(kind(), gpu, **WIDE), 3)


def test_a_class_that_is_patched_later(gpu, check, monkeypatch):
    block = served(Mlp(), gpu, **WIDE)
    monkeypatch.setattr(Mlp, "forward", lambda self, x: self.up(x))
    check(block, 1)


@pytest.mark.parametrize(
    ("kind", "name", "count"),
    [(Projections, name, 3) for name in ("q", "v", "norm")] + [(Mlp, "up", 3), (Mlp, "act", 3), (Mlp, "down", 2)],
)
def test_every_hook_runs(gpu, check, kind, name, count):
    block, seen = served(kind(), gpu, **WIDE), []
    child, every = getattr(block, name), torch.nn.modules.module.register_module_forward_hook
    for register in (child.register_forward_hook, child.register_forward_pre_hook, every):
        with register(lambda module, inputs, *_: seen.append((module, type(inputs[0])))):
            check(block, 3 if register is every else count)
        assert seen.count((child, torch.Tensor)) == 1
        seen.clear()
    check(block, GEMMS[kind])


def test_a_hook_that_writes_to_the_input(gpu):
    block = served(Projections(), gpu, **WIDE)
    with torch.inference_mode():
        x = randn(4, WIDTH, dtype=BF16, device=gpu)
        block.norm = torch.nn.Sequential(block.norm)
        block.norm[0].register_forward_hook(lambda *_: (x.mul_(2), None)[1])
        assert_near(block(x)[1:], exactly(block, x)[1:])


def _doubled(layer):
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)


CHANGES = {
    "a replaced forward": _doubled,
    "other activations": lambda layer: setattr(layer, "activations", "rowwise"),
    "a bound": lambda layer: setattr(layer, "input_scale_ub", 0.5),
    "a bias": lambda layer: setattr(layer, "bias", torch.nn.Parameter(layer.weight[:, 0].clone(), False)),
    "another weight": lambda layer: setattr(layer, "weight", served(Mlp(), layer.weight.device).up.weight),
    "a write to the scales": lambda layer: layer.weight.scale.mul_(2),
    "a plain layer": gb.nn.dequantize,
}


@BLOCKS
@pytest.mark.parametrize("change", CHANGES)
def test_a_sibling_that_is_changed_runs_alone(gpu, kind, change):
    block, x = served(kind(), gpu, **WIDE), randn(4, WIDTH, dtype=BF16, device=gpu)
    before = block(x)
    CHANGES[change](first_two(block)[1])
    torch.testing.assert_close(block(x), kind.forward(block, x), rtol=0, atol=0)
    assert change == "a plain layer" or not torch.equal(block(x)[1], before[1])


@BLOCKS
def test_gradients(gpu, kind):
    block, x = served(kind(bias=True), gpu, **WIDE), randn(4, WIDTH, dtype=BF16, device=gpu)
    for leaf in (x, first_two(block)[1].bias):
        with torch.enable_grad():
            leaf.requires_grad_()
            found, wanted = (torch.autograd.grad(y[1].square().sum(), leaf)[0] for y in (block(x), exactly(block, x)))
        assert_near(found, wanted, 0.02)
        leaf.requires_grad_(False)


def test_results_are_independent_for_autograd(gpu):
    block, factor = served(Projections(), gpu), torch.ones((), device=gpu, dtype=BF16, requires_grad=True)
    with torch.enable_grad():
        q, k, _ = block(randn(1, WIDTH, dtype=BF16, device=gpu))
        loss = (k * factor).sum() + q.add_(factor).sum()
        assert_near(torch.autograd.grad(loss, factor)[0], k.double().sum() + q.numel(), 0.02)


@BLOCKS
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_new_weights_reach_the_product(gpu, check, kind, recipe):
    block, other, third = (served(kind(bias=True), gpu, recipe, **WIDE) for _ in range(3))
    check(block, GEMMS[kind])
    block.load_state_dict(other.state_dict())
    first_two(block)[0].weight.copy_(first_two(third)[0].weight)
    first_two(block)[1].state_dict()["weight_scale"].mul_(3)
    first_two(block)[1].bias.add_(1)
    check(block, GEMMS[kind])


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_a_write_to_the_scales_that_leaves_no_version(gpu, check, recipe):
    block = served(Projections(), gpu, recipe, **WIDE)
    kept = block.v.weight.scale.data
    block.k.weight.scaled.T.scale.data.mul_(3)
    for _ in range(2):
        with torch.inference_mode():
            check(block, 1)
        kept.mul_(2)
    del kept
    check(block, 1)
    block(randn(1, WIDTH, dtype=BF16, device=gpu))
    assert not any(layer.weight.scaled._stored.lent for layer in (block.q, block.k, block.v))


def _saved(block):
    torch.save(block, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _assigned(block):
    blank = served(Mlp(), "meta", **WIDE)
    blank.load_state_dict(block.state_dict(), assign=True)
    return blank


def _moved(block):
    device = block.up.weight.device
    blank = copy.deepcopy(block).to("meta").to_empty(device=device)
    blank.load_state_dict(block.state_dict())
    return blank.float().bfloat16()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _saved, _assigned, _moved])
def test_a_copy_shares_too_and_is_its_own(gpu, check, copied):
    block, x = served(Mlp(), gpu, **WIDE), randn(4, WIDTH, dtype=BF16, device=gpu)
    twin, before = copied(block), block(x)
    assert_same(twin(x), before)
    twin.load_state_dict(served(Mlp(), gpu, **WIDE).state_dict())
    check(twin, 2)
    assert_same(block(x), before)


def test_a_weight_that_has_run_stays_where_a_graph_may_read_it(gpu, check):
    block = Mlp().to(gpu, BF16)
    served(block.gate, gpu, **WIDE)(randn(4, WIDTH, dtype=BF16, device=gpu))
    address = block.gate.weight.scaled.data.data_ptr()
    check(served(block, gpu, **WIDE), 3)
    assert block.gate.weight.scaled.data.data_ptr() == address


def test_nothing_is_held_after_a_call_or_a_move(gpu):
    class Failing(torch.nn.Module):
        def forward(self, q):
            raise KeyError

    block, x = served(Projections(), gpu), randn(4, WIDTH, dtype=BF16, device=gpu)
    block(x)
    block.norm = Failing()
    with pytest.raises(KeyError):
        block(x)
    gc.collect()
    left = [weakref.ref(x), weakref.ref(block.q.weight._held.joint.whole.tensors["codes"].untyped_storage())]
    del x
    block.to("meta")
    assert [each() for each in left] == [None, None]


def test_threads_keep_their_own_results(gpu):
    """Each waits for the other between its first layer and its second."""

    class Meeting(torch.nn.Module):
        def forward(self, q):
            barrier.wait(30)
            return q

    block, barrier, found = served(Projections(), gpu, **WIDE), threading.Barrier(2), {}
    inputs = [randn(4, WIDTH, dtype=BF16, device=gpu) for _ in range(2)]
    wanted = [(block(x), exactly(block, x))[1] for x in inputs]
    block.norm = Meeting()
    threads = [threading.Thread(target=lambda i=i: found.update({i: block(inputs[i])})) for i in range(2)]
    [each.start() for each in threads], [each.join() for each in threads]
    for index in range(2):
        assert_near(found[index], wanted[index])


@BLOCKS
def test_autocast_and_compile(gpu, kind):
    block, x = served(kind(), gpu, **WIDE), randn(4, WIDTH, dtype=BF16, device=gpu)
    with torch.autocast(gpu, BF16):
        torch.testing.assert_close(block(x.float()), block(x), rtol=0, atol=0)
    assert_near(torch.compile(block, fullgraph=True, backend="aot_eager")(x), exactly(block, x))


@BLOCKS
def test_a_wrong_input_is_named_by_the_layer(gpu, kind):
    block = served(kind(), gpu)
    with pytest.raises(ValueError, match=rf"weight has shape \({first_two(block)[0].out_features}, 128\)"):
        block(randn(4, 64, dtype=BF16, device=gpu))


@pytest.mark.parametrize("recipe", RECIPES)
def test_many_rows_reach_the_last_layer_quantised(gpu, gemms, recipe):
    if (gpu, recipe) == ("cpu", "mxfp8"):
        pytest.skip("without Triton, MXFP8 activations stay wide")
    rows, width = (4096, 4096) if gpu == "cuda" else (1024, WIDTH)
    block, x = served(Mlp(bias=True, width=width), gpu, recipe), randn(rows, width, dtype=BF16, device=gpu)
    found, inputs = gemms(block, x)
    assert_near(found, exactly(block, x), 0.07)
    assert found.dtype == BF16 and isinstance(inputs[1], gb.ScaledTensor)


def test_many_rows_are_quantised_once_for_contiguous_results(gpu, gemms):
    block = Projections()
    block.q, block.k, block.v = (torch.nn.Linear(WIDTH, 1024) for _ in range(3))
    block, x = served(block, gpu), randn(1024, WIDTH, dtype=BF16, device=gpu)
    found, inputs = gemms(block, x)
    assert_near(found, exactly(block, x), 0.04)
    assert len(set(map(id, inputs))) == 1 and all(part.is_contiguous() for part in found)


def _faint(layer):
    """A state that cannot be re-based."""
    wide = randn(*layer.weight.shape, device=layer.weight.device)
    wide[:, :32] *= 2.0**-20
    weight = gb.quantize(wide, "mxfp8", dtype=torch.float8_e4m3fn)
    return {"weight": weight.data, "weight_scale": bits(weight.scale)}


def test_siblings_of_a_weight_that_is_no_longer_rebased(any_gpu, gemms):
    block, x = served(Projections(), any_gpu, "mxfp8", **WIDE), randn(2, WIDTH, dtype=BF16, device=any_gpu)
    block.q.load_state_dict(served(Projections(), any_gpu, "mxfp8").q.state_dict())
    assert_near(block(x), exactly(block, x))
    before = [bits(each).clone() for each in block.q.state_dict().values()]
    block.k.load_state_dict(_faint(block.k))
    x[:, :32] *= 2.0**20
    found, inputs = gemms(block, x)
    assert len(inputs) == 1
    assert_near(found, exactly(block, x))
    assert_near(Projections.forward(block, x), exactly(block, x))
    block.v.load_state_dict(block.k.state_dict())
    assert_near(block(x), exactly(block, x))
    for entry, wanted in zip(block.q.state_dict().values(), before, strict=True):
        assert_same(bits(entry), wanted)


@pytest.mark.gpu
@BLOCKS
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_graph_follows_a_load(kind, recipe):
    block, other = (served(kind(bias=True), "cuda", recipe, **WIDE) for _ in "ab")
    x, last = randn(4, WIDTH, dtype=BF16, device="cuda"), first_two(block)[1]
    block(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = block(x)
    block.load_state_dict(other.state_dict()), x.mul_(2), graph.replay()
    assert_near(found, exactly(other, x))
    if recipe == "mxfp8":
        last.load_state_dict(_faint(last), strict=False), graph.replay()
        assert_near(found, exactly(block, x))
    state = {key: entry for key, entry in last.state_dict().items() if key != "weight"}
    last.load_state_dict(state | {"weight": last.weight.scaled.data.float().to(torch.float8_e5m2)}), graph.replay()
    assert found[1].isnan().all()
    assert_near(block(x), exactly(block, x))


@pytest.mark.gpu
def test_a_state_can_go_to_another_process():
    from multiprocessing.reduction import ForkingPickler

    block = served(Projections(), "cuda")
    assert ForkingPickler.dumps(block.state_dict()["k.weight"]) and ForkingPickler.dumps(block)


@BLOCKS
def test_warmup_plans_the_shared_products(gpu, monkeypatch, kind):
    block = served(kind(), gpu, **WIDE)
    monkeypatch.setattr("gemm_backends.nn._warmup.warm_device", lambda device: None)
    gb.warmup(gpu, model=block, max_rows=2)
    monkeypatch.setattr("gemm_backends._ops.linear.bind_linear", None)
    x = randn(2, WIDTH, dtype=BF16, device=gpu)
    assert_near(block(x), exactly(block, x))


@pytest.mark.gpu
@torch.no_grad()
def test_the_compilers_own_graphs_read_joined_weights():
    block, other = (served(Mlp(), "cuda", "mxfp8", **WIDE) for _ in "ab")
    compiled, x = torch.compile(block, mode="reduce-overhead"), randn(4, WIDTH, dtype=BF16, device="cuda")
    for _ in range(3):
        assert_near(compiled(x), exactly(block, x))
    block.load_state_dict(other.state_dict())
    assert_near(compiled(x), exactly(other, x))


@pytest.mark.parametrize("architecture", ["sm_100", "gfx942"])
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@torch.no_grad()
def test_other_gpus_forms_of_a_weight(emulate, gemms, architecture, recipe):
    emulate(architecture, triton=False, fresh=False)
    block, other = (served(Projections(), "cpu", recipe, activations=recipe) for _ in "ab")
    block.load_state_dict(other.state_dict())
    x = gb.quantize(randn(4, WIDTH), recipe).dequantize(BF16)
    found, inputs = gemms(block, x)
    assert_near(found, exactly(other, x), 0.02)
    assert len(inputs) == 1


@pytest.mark.parametrize(
    ("architecture", "backend", "recipe", "kind"),
    [("sm_89", "cublaslt", "tensorwise", Projections), ("gfx942", "hipblaslt", "rowwise", Mlp)],
)
@torch.no_grad()
def test_layers_run_apart_where_their_backend_refuses_the_shared_gemm(
    emulate, gemms, architecture, backend, recipe, kind
):
    emulate(architecture, triton=False, fresh=False)
    block, x = served(kind(), "cpu", recipe, activations=recipe, backend=backend), randn(3, WIDTH, dtype=BF16)
    found, inputs = gemms(block, x)
    assert_near(found, exactly(block, x), 0.1)
    assert len(inputs) == 3
