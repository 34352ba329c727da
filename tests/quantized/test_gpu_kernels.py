import pytest
import torch

from quantized.kvarn import Codec
from tests.support.commands import script
from tests.support.kernel_checks import CODECS, SHAPES, check_triton

pytest.importorskip("triton")

from quantized.kernels.gpu import int8, kvarn, nvfp4
from tests.support.triton_build import ARCHITECTURES, SHARED_MEMORY_LIMIT, build

REAL_COLUMNS = (4096, 6656, 19968)
LAUNCHES = [
    (nvfp4.one_token, nvfp4.ONE_TOKEN),
    *((nvfp4.few_tokens, launch) for launch in nvfp4.FEW_TOKENS.values()),
    (nvfp4.expand, nvfp4.EXPAND),
]


def pointers(dtype):
    return {"x": dtype, "out": dtype, "codes": "i64", "scales": "u8", "divisor": "fp32"}


def test_they_match_the_twin_in_the_interpreter():
    assert script("tests.support.kernel_checks", "interpreter", TRITON_INTERPRET=1).strip() == "matched"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_they_build_without_spills_within_consumer_shared_memory(architecture):
    for kernel, launch in LAUNCHES:
        for dtype, columns in [*(("bf16", columns) for columns in REAL_COLUMNS), ("fp32", 6656)]:
            built = build(kernel, architecture, pointers(dtype), launch | {"GROUPS": columns // 16})
            assert built.stack_bytes == 0, (kernel, launch, dtype, columns)
            assert built.shared_bytes <= SHARED_MEMORY_LIMIT, (kernel, launch, dtype, columns)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_int8_head_builds_likewise(architecture, dtype):
    types = pointers(dtype) | {"codes": "i8", "scales": "fp32"}
    built = build(int8.product, architecture, types, int8.LAUNCH | {"COLUMNS": 6656})
    assert built.stack_bytes == 0
    assert built.shared_bytes <= SHARED_MEMORY_LIMIT


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tile_attention_builds_likewise(architecture):
    types = {"q": "bf16", "records": "u8", "out": "fp32", "bests": "fp32", "totals": "fp32"}
    for launch in kvarn.LAUNCHES.values():
        for codec in [CODECS[0], Codec(8, 8, 128), CODECS[-1]]:
            built = build(kvarn.tile_attention, architecture, types, launch | kvarn.constants(codec))
            assert built.stack_bytes == 0, (launch, codec)
            assert built.shared_bytes <= SHARED_MEMORY_LIMIT, (launch, codec)


def test_a_kernel_starved_of_registers_is_seen_to_spill():
    launch = nvfp4.ONE_TOKEN | {"GROUPS": 416, "maxnreg": 32}
    assert build(nvfp4.one_token, 86, pointers("bf16"), launch).stack_bytes > 0


@pytest.mark.gpu
def test_they_match_the_twin_on_a_gpu():
    shapes = [*SHAPES, (19968, 6656), (6656, 19968)]
    assert check_triton("cuda", {torch.float32: 1e-5, torch.bfloat16: 1e-2}, shapes) == "matched"
