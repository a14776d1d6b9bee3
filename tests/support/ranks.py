"""One rank's share of the distributed tests. Each check compares it with the same model in one process.

python -m support.ranks FOLDER RANK RANKS DEVICE
"""

import copy
import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemm_backends as gb
from support.blocks import Mlp
from support.oracle import RECIPES


def model_of(recipe, device, hidden=256, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 48)).to(device)
    return gb.nn.convert(model, recipe) if recipe else model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_near(got, wanted, tolerance=1e-5):
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        error = (whole(ours) - theirs).norm() / theirs.norm()
        assert error <= tolerance, f"item {index} is off by {error:.3g}"


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def sharded(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp(mesh, recipe, folder):
    """Two steps beside one process that takes the ranks' batches in turn, then a checkpoint."""
    device, ranks = mesh.device_type, mesh.size()
    model, alone = sharded(model_of(recipe, device, 101), mesh), model_of(recipe, device, 101)
    optimisers = [torch.optim.SGD(each.parameters(), lr=2**-4, momentum=0.5) for each in (model, alone)]
    for batches in torch.randn(2, ranks, 19, 64, device=device):
        for optimiser in optimisers:
            optimiser.zero_grad()
        model(batches[mesh.get_local_rank()]).square().mean().backward()
        for batch in batches:
            alone(batch).square().mean().backward()
        for gradient in gradients(alone):
            gradient /= ranks
        assert_near(gradients(model), gradients(alone))
        for optimiser in optimisers:
            optimiser.step()

    path = f"{folder}/fsdp-{recipe}"
    dcp.save(dict(zip("mo", get_state_dict(model, optimisers[0]), strict=True)), checkpoint_id=path)
    fresh = sharded(model_of(recipe, device, 101, seed=1), mesh)
    optimiser = torch.optim.SGD(fresh.parameters(), lr=1, momentum=0.5)
    dcp.load(state := dict(zip("mo", get_state_dict(fresh, optimiser), strict=True)), checkpoint_id=path)
    set_state_dict(fresh, optimiser, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_near(fresh.parameters(), alone.parameters())
    assert_near(*([each["momentum_buffer"] for each in o.state.values()] for o in (optimiser, optimisers[1])))
    plain = model_of(None, device, 101, seed=2)
    dcp.load({"m": plain.state_dict()}, checkpoint_id=path)
    assert_near(plain.parameters(), alone.parameters())

    fully_shard(plain, mesh=mesh)(batches[0])  # which leaves it gathered
    assert not gb.nn.explain(plain, recipe, inference=True).converted


def fsdp_in_bf16(mesh, recipe, folder):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(model_of(recipe, mesh.device_type), mesh, mp_policy=policy)
    alone, x = model_of(recipe, mesh.device_type).bfloat16(), torch.randn(32, 64, device=mesh.device_type)
    for each in (model, alone):
        each(x.bfloat16()).sum().backward()
    assert_near(gradients(model), [gradient.float() for gradient in gradients(alone)])


def in_shards(model, x, ranks):
    """What the ranks compute, as layers of their own: each has its own scales."""
    first, _, second = model
    result = second.bias
    for up, bias, down in zip(
        first.weight.chunk(ranks), first.bias.chunk(ranks), second.weight.chunk(ranks, 1), strict=True
    ):
        hidden = torch.func.functional_call(first, {"weight": up, "bias": bias}, x).relu()
        result = result + torch.func.functional_call(second, {"weight": down, "bias": None}, hidden)
    return result


def tensor_parallel(mesh, recipe, folder):
    device, rank, ranks = mesh.device_type, mesh.get_local_rank(), mesh.size()

    def outcome(model, call, x, grad):
        result = call(x := x.clone().requires_grad_())
        result.backward(grad)
        return [result.detach(), x.grad, *gradients(model)]

    for by_sequence, converts_first in itertools.product((False, True), repeat=2):
        layout = Shard(1) if by_sequence else None
        plan = {"0": ColwiseParallel(input_layouts=layout), "2": RowwiseParallel(output_layouts=layout)}
        model = parallelize_module(model_of(recipe if converts_first else None, device), mesh, plan)
        gb.nn.convert(model, recipe)
        x, grad = torch.randn(2, 16, 64, device=device), torch.randn(2, 16, 48, device=device)

        def own(tensor, by_sequence=by_sequence):
            return tensor.chunk(ranks, 1)[rank] if by_sequence else tensor

        found = outcome(model, model, own(x), own(grad))
        alone, pieces = model_of(recipe, device), model_of(recipe, device)
        wanted = outcome(pieces, lambda x, pieces=pieces: in_shards(pieces, x, ranks), x, grad)
        assert_near(found, [*map(own, wanted[:2]), *wanted[2:]])
        # These shards end where blocks do. Scales that span them differ by the quantiser's own error.
        wanted = outcome(alone, alone, x, grad)
        assert_near(found, [*map(own, wanted[:2]), *wanted[2:]], 1e-5 if recipe in ("blockwise", "mxfp8") else 0.15)

    dcp.save(get_model_state_dict(model), checkpoint_id=f"{folder}/parallel-{recipe}")
    other = sharded(model_of(recipe, device, seed=1), mesh)
    dcp.load(state := get_model_state_dict(other), checkpoint_id=f"{folder}/parallel-{recipe}")
    set_model_state_dict(other, state)
    assert_near(other.parameters(), alone.parameters())

    if recipe == "mxfp8":
        model.zero_grad()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_near(outcome(model, compiled, own(x), own(grad)), [whole(part) for part in found])


def served(mesh, recipe, folder):
    """An inference model's state goes through a distributed checkpoint too."""
    saved, loaded = (gb.nn.convert(model_of(None, mesh.device_type, seed=s), recipe, inference=True) for s in (0, 1))
    saved[0].input_scale, saved[2].activations = 0.002, "mxfp8"
    dcp.save(get_model_state_dict(saved), checkpoint_id=f"{folder}/served-{recipe}")
    dcp.load(state := get_model_state_dict(loaded), checkpoint_id=f"{folder}/served-{recipe}")
    set_model_state_dict(loaded, state)
    x = torch.randn(5, 64, device=mesh.device_type)
    assert_near([loaded(x)], [saved(x)], 0)


def replicated(mesh, recipe, folder):
    """DDP hands rank 0's quantised weights to the others, beside the parameters that train, and so does a broadcast."""

    def served_model(seed):
        model = model_of(None, mesh.device_type, seed=seed).bfloat16()
        return gb.nn.convert(model, recipe, inference=True, filter=lambda name, _: name == "0")

    def assert_same_state(model, wanted):
        for ours, theirs in zip(model.state_dict().values(), wanted.state_dict().values(), strict=True):
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))

    model = served_model(mesh.get_local_rank())
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    assert_same_state(model, served_model(0))
    wrapped(torch.randn(5, 64, device=mesh.device_type).bfloat16()).sum().backward()
    assert model[2].weight.grad.any()
    model = served_model(mesh.get_local_rank() + 5)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    assert_same_state(model, served_model(5))


def gated_mlp(mesh, recipe, folder):
    """On a GPU it stays one node of autograd. Every rank has the same batch."""
    torch.manual_seed(0)
    device = mesh.device_type
    alone, x = gb.nn.convert(Mlp(True, width=32).to(device), recipe, only="*"), torch.randn(16, 32, device=device)
    alone(x).square().sum().backward()
    in_shards = fully_shard(copy.deepcopy(alone), mesh=mesh, reshard_after_forward=True)
    for model in (in_shards, torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))):
        for _ in range(1 if device == "cpu" else 4):
            model.zero_grad()
            (result := model(x)).square().sum().backward()
            assert_near(gradients(model), gradients(alone))
            assert (result.grad_fn.name() == "_MlpBackward") == (device != "cpu")


CHECKS = (fsdp, fsdp_in_bf16, tensor_parallel, served, replicated, gated_mlp)


def main(folder, rank, ranks, device):
    torch.set_num_threads(1)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=int(rank), world_size=int(ranks))
    mesh = init_device_mesh(device, (int(ranks),))
    for check, recipe in itertools.product(CHECKS, RECIPES):
        check(mesh, recipe, folder)
        print("passed", check.__name__, recipe, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a thread of gloo's aborts the process if it frees a tensor while Python shuts down
