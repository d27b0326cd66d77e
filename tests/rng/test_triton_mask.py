"""The CUDA mask kernel without a GPU: in Triton's interpreter, and compiled for Hopper."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.ranks import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

KEY, THRESHOLD = 2**127 + 0x123456789ABCDEF, 6554
SPANS = [(0, 9000), (3, 5), (4093, 4100), (2**36 + 1, 40)]


def philox(counter, key):
    """Philox-4x32-10 from its definition (Salmon et al. 2011)."""
    low = 0xFFFFFFFF
    words, keys = [counter & low, counter >> 32, 0, 0], [key & low, key >> 32]
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second >> 32 ^ words[1] ^ keys[0],
            second & low,
            first >> 32 ^ words[3] ^ keys[1],
            first & low,
        ]
        keys = [(keys[0] + 0x9E3779B9) & low, (keys[1] + 0xBB67AE85) & low]
    return words


def expected_mask(key, start, length):
    counters = range(start // 8, (start + length + 7) // 8)
    words = np.array([philox(counter, key % 2**62 + 2**62) for counter in counters], "<u4")
    return (words.view("<u2").ravel()[start % 8 :][:length] >= THRESHOLD).astype(np.uint8)


def in_fresh_python(code, **environment):
    """Triton chooses between interpreting and compiling when it is imported."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_reference_gives_the_published_answer():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_the_interpreted_kernel_is_philox_and_stays_in_bounds():
    code = f"""
import torch
from megasel.rng.triton_mask import fill_mask
for start, length in {SPANS}:
    padded = torch.full((length + 16,), 7, dtype=torch.uint8)
    fill_mask(padded[8:-8], {KEY}, start, {THRESHOLD})
    print(*padded.tolist(), sep="")
"""
    lines = in_fresh_python(code, TRITON_INTERPRET="1").split()
    masks = ["".join(map(str, expected_mask(KEY, *span))) for span in SPANS]
    assert lines == [f"77777777{mask}77777777" for mask in masks]
    assert not np.array_equal(expected_mask(KEY + 1, *SPANS[0]), expected_mask(KEY, *SPANS[0]))


def test_the_kernel_compiles_for_sm_90(tmp_path):
    code = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from megasel.rng.triton_mask import COUNTERS_PER_PROGRAM, mask_kernel
types = ["*u8", "i64", "i32", "i32", "i32", "i32", "constexpr"]
signature = dict(zip(mask_kernel.arg_names, types))
source = ASTSource(mask_kernel, signature, {"COUNTERS": COUNTERS_PER_PROGRAM})
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
print(len(kernel.asm["cubin"]) > 0, ".target sm_90" in kernel.asm["ptx"])
"""
    assert in_fresh_python(code, TRITON_CACHE_DIR=str(tmp_path)).split() == ["True", "True"]
