"""The elementwise passes of a gated MLP, against float64 autograd."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.operands import randn

from gemm_backends._casts import gate as gates
from gemm_backends._runtime import first_use, probe

FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}


def passes(g, u, grad, gate):
    return gates.forward(g, u, gate, True), *gates.backward(g, u, grad.clone(), gate)


def exactly(g, u, grad, gate):
    g, u = (each.double().requires_grad_() for each in (g, u))
    output = FUNCTIONS[gate](g) * u
    return output.detach(), *torch.autograd.grad(output, (g, u), grad.double())


@pytest.fixture
def kernels(any_gpu, monkeypatch):
    """A device on which torch does not stand in for them."""
    ran = gates._ran
    monkeypatch.setattr(gates, "_ran", lambda *given: ran(*given) or pytest.fail("torch did the work"))
    return any_gpu


@pytest.mark.parametrize("gate", FUNCTIONS)
@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (16, 144)), (torch.float16, (3, 347)), (torch.float32, (1, 1))], ids=str
)
def test_results_are_rounded_once(kernels, gate, dtype, shape):
    g, u, grad = (3 * randn(*shape, dtype=dtype, device=kernels) for _ in range(3))
    found = passes(g, u, grad, gate)
    for got, wanted in zip(found, exactly(g, u, grad, gate), strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(dtype).eps / 2 + 1e-5, atol=1e-4)
    assert torch.equal(gates.forward(g.clone(), u, gate, False), found[0])


@pytest.mark.parametrize("gate", FUNCTIONS)
def test_nan_and_infinity_come_out_as_in_torch(kernels, gate):
    values = (0.0, 1.5, -300.0, 300.0, torch.inf, -torch.inf, torch.nan)
    g, u, grad = torch.tensor(list(itertools.product(values, repeat=3)), device=kernels).T
    for got, wanted in zip(passes(g, u, grad, gate), exactly(g, u, grad, gate), strict=True):
        assert torch.equal(got.isfinite(), wanted.isfinite())
        torch.testing.assert_close(got[got.isfinite()].double(), wanted[got.isfinite()], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "count"), [("gate_kernel", 3), ("gate_backward_kernel", 4)])
def test_the_first_use_check_tells_right_from_wrong(any_gpu, monkeypatch, name, count):
    check = gates._check(name, "silu", [torch.empty(48, dtype=torch.bfloat16, device=any_gpu)] * count)
    monkeypatch.setattr(first_use, "_verdicts", {})
    assert first_use.passes(check, probe.describe(any_gpu), torch.device(any_gpu))
    monkeypatch.setattr(gates, "_launch", lambda name, _, tensors, launch=gates._launch: launch(name, "gelu", tensors))
    assert "wrong elements" in check.run()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB")
    g, u, grad = (torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    tails = [each[-8192:].normal_().clone() for each in (g, u, grad)]
    found = gates.forward(g, u, "silu", True)[-8192:].clone(), *gates.backward(g, u, grad, "silu")
    assert all(torch.equal(got[-8192:], same) for got, same in zip(found, passes(*tails, "silu"), strict=True))
