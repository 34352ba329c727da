"""What a GPU needs of the driver, of torch's build and of the system. A fault is told as a cause and a remedy."""

import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pynvml
import torch

LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's release notes
# Compute capabilities. torch's builds for CUDA 12.6 cover Maxwell to Hopper, and those for CUDA 13 begin at Turing.
MAXWELL = (5, 0)
TURING = (7, 5)
HOPPER = (9, 0)


@dataclass(frozen=True)
class NvidiaCard:
    """A card as its driver reports it, which needs nothing of torch."""

    name: str
    capability: tuple[int, int]
    driver: str

    @classmethod
    def find(cls) -> "NvidiaCard | None":
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            if pynvml.nvmlDeviceGetCount():
                handle = pynvml.nvmlDeviceGetHandleByIndex(0)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
                return cls(pynvml.nvmlDeviceGetName(handle), (major, minor), pynvml.nvmlSystemGetDriverVersion())
        return None

    def runs_cuda(self, major: int) -> bool:
        """Whether its driver is new enough. A CUDA that is newer than our table needs at least the table's newest."""
        return int(self.driver.partition(".")[0]) >= LEAST_DRIVERS.get(major, max(LEAST_DRIVERS.values()))


def gpu_fault(index: int) -> str | None:
    """Why torch cannot use this GPU, or None if it can."""
    with _without_torch_warnings():
        if not torch.cuda.is_available():
            return unused_card_fault() or _no_card_fault()
        count = torch.cuda.device_count()
        if index >= count:
            return f"torch finds no such GPU. The last is cuda:{count - 1}."
        capability = torch.cuda.get_device_capability(index)
        if _has_kernels_for(capability):
            return None
        name = torch.cuda.get_device_name(index)
    found = NvidiaCard.find()  # Without NVML the driver is taken to be new, since CUDA has started on it.
    card = NvidiaCard(name, capability, found.driver if found else str(LEAST_DRIVERS[13]))
    major, minor = capability
    return f"torch {torch.__version__} has no kernels for the {name} (sm_{major}{minor}). {_torch_remedy(card)}"


def unused_card_fault() -> str | None:
    """Why an NVIDIA card that is here is of no use to torch. None if there is none, or if the user has hidden it."""
    with _without_torch_warnings():
        if torch.cuda.is_available():
            return gpu_fault(0)
    card = NvidiaCard.find()
    if not card or _cards_are_hidden():
        return None
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA, so it cannot use the {card.name}. {_torch_remedy(card)}"
        )
    if not card.runs_cuda(int(torch.version.cuda.partition(".")[0])):
        return f"driver {card.driver} is too old for torch's CUDA {torch.version.cuda}. {_torch_remedy(card)}"
    return (
        f"torch cannot start CUDA on the {card.name} (driver {card.driver}). "
        "Check CUDA_VISIBLE_DEVICES, and reboot if the driver was just updated."
    )


def triton_fault() -> str | None:
    """What Triton lacks, or None. It compiles a C extension to launch each kernel."""
    if find_spec("triton") is None:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton is not installed. Run: pip install {package}"
    if sys.platform == "win32":  # triton-windows brings a compiler of its own.
        return None
    compiler = os.environ.get("CC")
    if compiler and not shutil.which(compiler):
        return f"Triton cannot find the compiler {compiler} that CC names. Unset CC, or correct it."
    missing = []
    if not (compiler or shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        missing.append("Python.h")
    if not missing:
        return None
    return (
        f"Triton cannot build its launcher without {' and '.join(missing)}. "
        "Install gcc and this Python's headers, as in: sudo apt install gcc libc6-dev python3-dev"
    )


def _no_card_fault() -> str:
    if _cards_are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or use --device cpu."
    if torch.version.cuda is None:
        return "this build of torch has no CUDA. Check the driver and torch, or use --device cpu."
    return "torch finds no such GPU. Check that nvidia-smi lists it (Docker needs --gpus all), or use --device cpu."


def _cards_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of the same major version, and PTX runs on any later card."""
    architectures = torch.cuda.get_arch_list()  # such as sm_86, sm_90a and compute_120
    if torch.version.hip or not architectures:
        return True
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _torch_remedy(card: NvidiaCard) -> str:
    """The build of torch that suits the card and its driver, and the driver to get first if none does."""
    if card.capability < MAXWELL:
        return "No build of torch runs on that card: use --device cpu."
    needs_12 = card.capability < TURING
    stays_on_12 = card.capability <= HOPPER and card.runs_cuda(12) and not card.runs_cuda(13)
    major, build = (12, "cu126") if needs_12 or stays_on_12 else (13, "cu130")
    command = f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"
    if sys.platform == "win32":  # On Linux, torch's own requirement does this.
        command += f', and then: pip install "cuda-bindings=={major}.*"'
    if not card.runs_cuda(major):
        update = f"Update the NVIDIA driver to {LEAST_DRIVERS[major]} or later"
        has_that_build = (torch.version.cuda or "").startswith(f"{major}.") and not torch.cuda.is_available()
        return f"{update}." if has_that_build else f"{update}, and run: {command}"
    if stays_on_12 and not needs_12 and torch.version.cuda:
        return f"Update the NVIDIA driver to {LEAST_DRIVERS[13]} or later, or run: {command}"
    return f"Run: {command}"


@contextmanager
def _without_torch_warnings() -> Iterator[None]:
    """torch warns of an old driver or card at length, and with no exact remedy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.cuda")
        yield
