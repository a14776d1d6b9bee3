"""What the native module hands to the driver for a sequence of launches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import machines

from gemm_backends._runtime import _native

# A process of its own and without torch, so that nothing else meets the stand-in.
PROGRAM = """
import struct, _native
first, second = (_native.Kernel(b"", name, 0, 128, 0) for name in ("first", "second"))
run = _native.Sequence([
    _native.Launch(first, 3, 1, struct.pack("8xq144x", 7), [(0, (2, 0)), (16, (0, 2**33))], []),
    _native.Launch(second, 4, 2, struct.pack("128xq24x", 9), [(136, (0, 0))], [(0, ((2, 256), 5, 128, 128, 8))]),
]).run
run((1000, 0, 2**47), 11)
"""


def run(folder, program):
    (folder / "libcuda.so.1").symlink_to(machines.stand_in_path("driver"))
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(Path(_native.__file__).parent)}
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def test_each_launch_gets_its_constants_with_its_pointers_and_maps_among_them(tmp_path):
    done = run(tmp_path, PROGRAM)
    assert done.returncode == 0, done.stderr
    assert [[name, *map(int, words)] for name, *words in map(str.split, done.stdout.splitlines())] == [
        ["first", 3, 11, 2**47, 7, 1000 + 2**33, *[0] * 17],
        ["second", 4, 11, 2**47 + 256, 5, *[0] * 14, 9, 1000, 0, 0],
    ]


def test_a_program_repeats_the_watched_steps_at_other_addresses(tmp_path):
    watch = "seen = []; note = lambda *step: seen.append(step); _native.watch(note); run("
    again = """
_native.watch(None)
((step, addresses, stream),) = seen
assert (addresses, stream) == ([1000, 0, 2**47], 11)
del run
_native.Program([(step, [(1, 24), None, (0, 0)])] * 2).run((4096, 500), 12)
"""
    done = run(tmp_path, PROGRAM.replace("\nrun(", f"\n{watch}") + again)
    assert done.returncode == 0, done.stderr
    assert [[name, *map(int, words)] for name, *words in map(str.split, done.stdout.splitlines())][2:] == [
        ["first", 3, 12, 4096, 7, 524 + 2**33, *[0] * 17],
        ["second", 4, 12, 4096 + 256, 5, *[0] * 14, 9, 524, 0, 0],
    ] * 2


def test_a_missing_address_launches_nothing(tmp_path):
    done = run(tmp_path, PROGRAM.replace("(1000, 0, 2**47)", "(1000, 0)"))
    assert "IndexError" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "right, wrong, report",
    [("q144x", "q4096x", "too many arguments"), ("(136,", "(160,", "outside"), ("[(0, ((", "[(8, ((", "misaligned")],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, right, wrong, report):
    assert report in run(tmp_path, PROGRAM.replace(right, wrong)).stderr
