"""Each product against its twin at the model's own shapes. A load compares only a few rows."""

import warnings
from collections.abc import Iterator

import torch

from glimmer_local.engine.warm_up import open_kernels
from glimmer_local.planning.model_spec import ModelSpec
from glimmer_local.planning.target import Target
from glimmer_local.tasks.doctor import REPORT, Check
from quantized.formats.matrix import Format, Matrix, random_matrix
from quantized.kernels import reference
from quantized.kernels.select import Kernels, family
from quantized.kernels.verify import TOLERANCE, KernelWarning, reason_of

TOKENS = {"cpu": (1, 16, 65), "gpu": (1, 16, 65, 257)}  # a step, a step with drafts, and each kind of prefill
MOST_VALUES = 20_000 * 6656  # a block's largest matrix. The head, at ten times that, is cut.
CPU_REMEDY = f"Upgrade numba, and delete its cache (NUMBA_CACHE_DIR, or __pycache__). If it persists: {REPORT}"
GPU_REMEDY = (
    "Install the Triton that your torch requires, a C compiler, a current driver, and the cuda-bindings whose major "
    f"version is that of torch's CUDA. If it persists: {REPORT}"
)


def remedy(target: Target) -> str:
    return GPU_REMEDY if target.is_cuda else CPU_REMEDY


def products(spec: ModelSpec, target: Target) -> Iterator[Check]:
    cases: dict[Format, set[tuple[int, int, bool]]] = {}
    for bank_spec in spec.bank_specs:
        for module, (rows, columns) in bank_spec.unit.matrices.items():
            case = min(rows, MOST_VALUES // columns), columns, module in bank_spec.unit.sensitive
            cases.setdefault(bank_spec.formats[module], set()).add(case)
    kernels = open_kernels(target)
    for format, shapes in cases.items():
        name = f"{str(getattr(format, 'dtype', type(format).__name__)).removeprefix('torch.')} products"
        try:
            with warnings.catch_warnings(action="error", category=KernelWarning):
                errors = [
                    _error(kernels, random_matrix(format, (r, c)).to(target.where), careful) for r, c, careful in shapes
                ]
        except Exception as failure:  # compilers and drivers raise all kinds
            yield Check(name, "failed", reason_of(failure), remedy(target))
            continue
        worst = float(torch.tensor(errors).max())  # which keeps a NaN
        detail = f"{len(shapes)} shape{'s' * (len(shapes) > 1)}, within {worst:.1e} of PyTorch"
        yield Check.of(name, worst <= TOLERANCE, detail, f"Answers may be wrong. {remedy(target)}")


def _error(kernels: Kernels, matrix: Matrix, careful: bool) -> float:
    counts = TOKENS[family(kernels.device)]
    x = torch.randn(max(counts), matrix.shape[1], generator=torch.Generator().manual_seed(0))
    x = x.to(kernels.device, kernels.dtype)
    matmul, expected = kernels.matmul_for(matrix.format, matrix.shape[1], careful), reference.matmul(x.float(), matrix)
    errors = [(matmul(x[:count], matrix) - expected[:count]).norm() / expected[:count].norm() for count in counts]
    return float(torch.stack(errors).max())
