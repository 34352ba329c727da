"""What the fuzzers share: a corpus in a temporary folder, the limits, and what counts as a finding.

A finding is any exception but a GlimmerError, an input that takes too long, or an allocation that is too large.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import atheris

from glimmer_local.errors import GlimmerError

TOY = Path(__file__).parent.parent / "tests" / "data" / "toy"
# libFuzzer's flags. Those on the command line come later, and so win.
LIMITS = ["-timeout=10", "-malloc_limit_mb=256", "-rss_limit_mb=2048", "-max_len=8192", "-print_final_stats=1"]


def run(
    parse: Callable[[bytes], object], seeds: Iterable[bytes], modules: Iterable[str], words: Iterable[bytes] = ()
) -> None:
    """Fuzzes `parse` until libFuzzer ends the process.

    The coverage of the imported modules whose names start with one of `modules` guides it. `words` are spliced into
    inputs. The folder is left behind, since it holds the input of any finding.
    """
    folder = Path(tempfile.mkdtemp(prefix="glimmer-fuzz-"))
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [*LIMITS, f"-artifact_prefix={folder}/"]
    if entries := [_dictionary_entry(word) for word in words]:
        (folder / "words").write_text("\n".join(entries))
        flags.append(f"-dict={folder / 'words'}")

    def test_one_input(data: bytes) -> None:
        with suppress(GlimmerError):
            parse(data)

    _instrument(tuple(modules))
    program, *arguments = sys.argv
    names_inputs = any(not argument.startswith("-") for argument in arguments)  # as when a finding is replayed
    inputs = [] if names_inputs else [str(corpus)]
    atheris.Setup([program, *flags, *arguments, *inputs], test_one_input)
    atheris.Fuzz()


def _dictionary_entry(word: bytes) -> str:
    escaped = "".join(f"\\x{byte:02x}" for byte in word)
    return f'"{escaped}"'


def _instrument(prefixes: tuple[str, ...]) -> None:
    """Instruments functions and methods in place, so that a fuzzer can import what it tests in the usual way."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(prefixes):
            continue
        for defined in vars(module).values():
            if getattr(defined, "__module__", None) != name:
                continue
            members = vars(defined).values() if isinstance(defined, type) else [defined]
            for member in members:
                function = getattr(member, "fget", member)  # a property's getter
                if hasattr(function, "__code__"):
                    atheris.instrument_func(function)
