"""`glimmer bench`: a model's speed, beside the limits of the machine that it runs on."""

from collections.abc import Callable
from dataclasses import replace

from glimmer_local.engine.model import Model
from glimmer_local.engine.timing.throughput import Benchmark
from glimmer_local.events import OnProgress
from glimmer_local.options import LoadOptions
from glimmer_local.planning.bandwidths import Bandwidths, matmul_rate
from glimmer_local.planning.target import Target


def run_benchmark(
    load_model: Callable[[], Model],
    options: LoadOptions,
    prompt_tokens: int,
    new_tokens: int,
    rounds: int,
    latencies: bool,
    on_progress: OnProgress,
) -> Benchmark:
    machine_limits = limits(Target.choose(options))  # before the load, while its samples still fit in memory
    with load_model() as model:
        benchmark = model.bench(prompt_tokens, new_tokens, rounds, on_progress, latencies)
    return replace(benchmark, limits=machine_limits)


def limits(target: Target) -> dict[str, float]:
    """The best that this machine does, under the keys of `Benchmark.rates`. What cannot be measured is left out."""
    target.require()
    bandwidths = Bandwidths.here(target, None, None)
    rates = {
        name: bandwidth.bytes_a_second
        for name, bandwidth in (("memory", bandwidths.device), ("link", bandwidths.link))
        if bandwidth.source == "measured"
    }
    if target.where.type == "cuda":
        rates["matmul"] = matmul_rate(target)
    return rates
