"""Triton's products, which serve where the tensor-core kernel cannot."""

import os
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from quantized.formats.dense import Dense
from quantized.formats.matrix import Matrix
from quantized.formats.nvfp4 import NVFP4
from tests.support import kernel_checks
from tests.support.commands import script
from tests.support.kernel_checks import FORMATS, SHAPES, VARIANTS

pytest.importorskip("triton")

from quantized.kernels.gpu.reader import SourceReader
from tests.support.gpu.triton_build import ARCHITECTURES, variants_of

META = torch.device("meta")
BUILT_ARCHITECTURES = ARCHITECTURES if os.environ.get("GLIMMER_ALL_BUILDS") else [86]  # for the less usual kernels


def variants(format, counts=(1, 16, 64, 65), dtype=torch.bfloat16, columns=6656, matrices=1):
    launches = []
    for tokens in counts:
        x = torch.empty(tokens, columns, dtype=dtype, device=META)
        stack = [(Matrix.empty(format, (256, columns)).to(META), x.new_empty(tokens, 256))] * matrices
        launches.append(kernel_checks.triton_kernel(format, columns, tokens, META, dtype).bind(x, stack))
    found = variants_of(*launches)
    assert len(found) == len(counts)
    return found


def assert_all_fit(architecture, format, **options):
    for variant in variants(format, **options):
        variant.assert_fits(architecture)


@pytest.mark.parametrize("formats", ["nvfp4", pytest.param("others", marks=pytest.mark.slow)])
def test_tritons_products_match_the_reference_in_the_interpreter(formats):
    assert script("tests.support.kernel_checks", "interpreter", formats, TRITON_INTERPRET=1).strip() == "matched"


def test_attention_over_random_trees_matches_the_reference_in_the_interpreter():
    assert script("tests.support.kernel_checks", "interpreter", "trees", TRITON_INTERPRET=1).strip() == "matched"


@pytest.mark.gpu
def test_attention_over_random_trees_matches_the_reference_on_a_gpu():
    kernel_checks.check_tree_attention("cuda")


@pytest.mark.parametrize("architecture", [86, *(pytest.param(a, marks=pytest.mark.slow) for a in ARCHITECTURES[1:])])
def test_nvfp4_builds_without_spills_within_consumer_shared_memory(architecture):
    assert_all_fit(architecture, NVFP4())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"columns": 19968}, {"dtype": torch.float32}, {"matrices": 4}], ids=str)
def test_nvfp4_also_fits_at_the_largest_width_in_float32_and_stacked(options):
    for architecture in BUILT_ARCHITECTURES:
        assert_all_fit(architecture, NVFP4(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS[1:], ids=str)
def test_each_other_format_fits_on_ampere_which_has_the_fewest_conversions(format):
    for architecture in BUILT_ARCHITECTURES:
        assert_all_fit(architecture, format)


@pytest.mark.parametrize("format", [*FORMATS, *VARIANTS, Dense(torch.float16)], ids=str)
def test_what_the_compiler_is_told_of_addresses_is_true(format):
    """Works out the generated addresses in torch, and checks each hint. Only a GPU would show a false one."""

    def max_contiguous(offsets, runs):
        assert runs == [1, 2]
        assert (offsets[:, 1::2] == offsets[:, ::2] + 1).all()
        return offsets

    read = SourceReader(format, 6656)
    format.decode(read)
    tl = SimpleNamespace(max_contiguous=max_contiguous, int32=torch.int32)
    scope, hints = {"tl": tl, "row": torch.arange(2), "group": torch.arange(32)}, 0
    for line in read.lines:
        if hint := re.search(r"tl\.max_contiguous\(.*\[1, 2\]\)", line):
            eval(hint[0], scope)
            hints += 1
        elif "tl.load" not in line:
            with suppress(NameError):  # it depends on a load, and so is no address
                exec(line, scope)
    assert hints or format != NVFP4()


def test_a_kernel_starved_of_registers_is_seen_to_spill():
    (variant,) = variants(NVFP4(), counts=[1])
    assert variant.build(86, maxnreg=32).stack_bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_nvfp4_matches_the_reference_on_a_gpu(dtype, tolerance):
    kernel_checks.check_triton(NVFP4(), [*SHAPES, (6656, 19968)], (1, 2, 17, 65, 257), "cuda", dtype, tolerance)
    kernel_checks.check_triton_stacks("cuda", dtype, tolerance)
    kernel_checks.check_triton_reads_every_value("cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", kernel_checks.in_batches([*FORMATS[1:], *VARIANTS]))
def test_each_other_format_matches_the_reference_on_a_gpu(formats):
    for format in formats:
        kernel_checks.check_triton(format, SHAPES[-1:], (1, 2, 17, 65), "cuda", torch.bfloat16, 1e-2)
