"""Kernels compile side by side, each once, and nothing runs or is kept without its kernel."""

import functools
import threading

import pytest
import torch

from gemm_backends._ops import calls
from gemm_backends._runtime import compiling
from gemm_backends._runtime.cache import Bound


@pytest.fixture
def kernel(monkeypatch):
    """kernel(name) compiles one. The first three end only if they run at the same time."""
    monkeypatch.setattr(compiling, "cores", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    together, disk = threading.Barrier(3), []

    def compile_(name):
        if name in "abc":
            together.wait(10)
        if name == "broken":
            raise RuntimeError("it does not compile")
        disk.append(name)
        return name

    def kernel(name):
        return name if name in disk else compiling.compiled(name, functools.partial(compile_, name))

    kernel.disk = disk
    return kernel


def test_tasks_get_through_once_all_their_kernels_are_compiled(kernel):
    done = []
    compiling.side_by_side(lambda own=own: done.append("".join(map(kernel, own))) for own in ("ad", "a", "be", "cd"))
    assert sorted(done) == ["a", "ad", "be", "cd"] and sorted(kernel.disk) == list("abcde")
    assert not compiling.is_batched()


def test_a_failed_compilation_is_raised_in_the_task_that_wants_it(kernel):
    with pytest.raises(RuntimeError, match="does not compile"):
        compiling.side_by_side([lambda: kernel("broken")])
    assert not compiling.is_batched()


def test_a_plan_that_was_bound_without_its_kernel_is_not_kept(kernel):
    key, kept = object(), []

    def task():
        try:
            found = kernel("d")
        except compiling.Pending:
            found = "nothing"
        calls.remember(key, Bound(lambda: found))
        kept.append((found, calls.replay(key, ())))

    compiling.side_by_side([task])
    assert kept[-1] == ("d", "d") and set(kept[:-1]) <= {("nothing", None)}


def test_a_wait_for_one_kernel_fills_the_idle_cores_and_no_more(kernel, monkeypatch):
    with compiling.alongside([lambda: 1 / 0, *(functools.partial(kernel, name) for name in "abbcde")]):
        assert kernel("a") == "a"
    assert sorted(kernel.disk) == list("abc")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with compiling.alongside([lambda: kernel("e")]):
        assert kernel("d") == "d" and "e" not in kernel.disk


@pytest.mark.parametrize("cores, expected", [(11, 11), (12, 24), (16, 24), (28, 28)])
def test_a_host_with_many_cores_compiles_all_of_a_weights_kernels_in_one_wait(monkeypatch, cores, expected):
    monkeypatch.setattr(compiling, "cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    all_queued, disk = threading.Event(), []

    def compile_(name):
        all_queued.wait(10)
        disk.append(name)

    def guesses():
        for name in range(1, 40):
            if name == expected:
                all_queued.set()
            yield functools.partial(compiling.compiled, name, functools.partial(compile_, name))

    with compiling.alongside(guesses()):
        assert compiling.compiled("wanted", lambda: "its code") == "its code"
    assert sorted(disk) == list(range(1, expected))
