"""From a model's headers and the budgets to a plan, or to a refusal that names a budget that works."""

from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from glimmer_local.checkpoint.drafters import DrafterCheckpoint, drafter_name, open_drafter_headers
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.errors import CheckpointError, DoesNotFitError, InputError
from glimmer_local.options import LoadOptions
from glimmer_local.planning.budget import Budgets, resolve_budgets
from glimmer_local.planning.footprint import footprint, runtime_allowance
from glimmer_local.planning.model_spec import ModelSpec, read_model_spec, with_drafter
from glimmer_local.planning.speed import Bandwidths, tokens_a_second
from glimmer_local.planning.target import Target
from glimmer_local.units import MIB, as_budget, format_bytes
from offload.plan import Footprint, Plan, minimum_budget_bytes, plan, resident_budget_bytes

SHORT_CONTEXT = 32 * 1024


@dataclass(frozen=True)
class Speed:
    """Calculated, in tokens a second."""

    without_drafter: float
    with_drafter: float | None
    rates: Bandwidths


@dataclass(frozen=True)
class MemoryPlan:
    """Where every byte goes. Each key of `to_json` is also an attribute."""

    device: str
    budget_bytes: int
    peak_bytes: int
    minimum_budget_bytes: int
    context: int
    resident_bytes: dict[str, int]
    transient_bytes: dict[str, int]
    host_bytes: dict[str, int]
    blocks: dict[str, dict[str, int]]
    settings: dict[str, str | int]  # as they will be used, with each `auto` resolved
    automatic: list[str]  # the settings that the user left to glimmer
    hints: list[str]
    notes: list[str]  # why `auto` left something out
    placement: Plan
    speed: Speed | None = None  # only from `plan`
    version: int = 1

    def to_json(self) -> dict[str, Any]:
        """A measured speed is left out, so that the same options always give the same JSON."""
        values = {name: value for name, value in vars(self).items() if name not in ("placement", "speed")}
        given = self.speed and "given" in (self.speed.rates.device.source, self.speed.rates.link.source)
        return {"version": self.version} | values | ({"speed": asdict(self.speed)} if self.speed and given else {})


@dataclass(frozen=True)
class Planner:
    checkpoint: Checkpoint
    spec: ModelSpec
    options: LoadOptions
    target: Target
    budgets: Budgets
    drafter: DrafterCheckpoint | None = None
    notes: tuple[str, ...] = ()
    streams_all: bool = False  # whatever fits, in order to test streaming

    def drafting(self, model: str) -> "Planner":
        """With the drafter that `--draft` asks for. `auto` goes without one that cannot be had or would not pay."""
        if not (name := drafter_name(model, self.options.draft)):
            if self.options.draft != "ngram" and self.options.draft_depth != "auto":
                raise InputError("--draft-depth needs a drafter. Add --draft, such as --draft ngram.")
            return self
        try:
            drafting = self.with_drafter(open_drafter_headers(name))
        except CheckpointError as error:
            return self.without_drafter(error)
        if self.options.draft != "auto":
            return drafting
        # By typical bandwidths, not measured ones, so that every run decides alike.
        speed = drafting.speed(Bandwidths.typical(self.target))
        if speed.with_drafter is None:
            return self.without_drafter(CheckpointError("It does not fit the budget."))
        if speed.with_drafter <= speed.without_drafter:
            rates = f"{speed.with_drafter:.1f} tokens a second instead of {speed.without_drafter:.1f}"
            return self.without_drafter(CheckpointError(f"By calculation it would give {rates}."))
        return drafting

    def with_drafter(self, drafter: DrafterCheckpoint) -> "Planner":
        return replace(self, spec=with_drafter(self.spec, drafter, self.options), drafter=drafter)

    def without_drafter(self, reason: CheckpointError) -> "Planner":
        if self.options.draft != "auto":
            raise reason
        notes = (f"The drafter is left out. {reason}",)
        return replace(self, spec=replace(self.spec, drafter=None), drafter=None, notes=notes)

    def speed(self, rates: Bandwidths) -> Speed:
        def rate(spec: ModelSpec) -> float | None:
            found = plan(self._footprint(spec, 0), self.budgets.device_bytes, self.budgets.host_bytes)
            return tokens_a_second(spec, found, self.target, rates) if found else None

        drafted = rate(self.spec) if self.spec.drafter else None
        return Speed(rate(replace(self.spec, drafter=None)) or 0.0, drafted, rates)

    def plan(self, runtime_bytes: int = 0) -> MemoryPlan:
        """`runtime_bytes` takes the place of the allowance if it is larger."""
        needs = self._footprint(self.spec, runtime_bytes)
        placement = plan(needs, self.budgets.device_bytes, self.budgets.host_bytes)
        if placement is None:
            raise self._refusal(needs)
        if self.streams_all:
            placement = replace(placement, streamed=tuple(range(len(needs.decoder_banks))))
        spec, options, schedule = self.spec, self.options, placement.schedule
        settings: dict[str, str | int] = {
            "device": str(self.target.where),
            "dtype": str(self.target.dtype).removeprefix("torch."),
            "head": spec.head_format,
            "quantize": options.quantize if any(bank_spec.to_pack for bank_spec in spec.blocks) else "none",
            "kv_cache": f"k{codec.key_bits}v{codec.value_bits}" if (codec := spec.codec) else "exact",
            "draft": spec.drafter.name if spec.drafter else "ngram" if options.draft == "ngram" else "none",
            "prefill_chunk": schedule.chunk_rows,
            "prefill_segment": schedule.segment_rows,
            "slots": placement.slots,
        }
        streamed, vision = len(placement.streamed), spec.vision
        return MemoryPlan(
            device=self.target.where.type,
            budget_bytes=self.budgets.device_bytes,
            peak_bytes=placement.peak_bytes,
            minimum_budget_bytes=minimum_budget_bytes(needs),
            context=spec.context,
            resident_bytes=placement.resident_bytes,
            transient_bytes=placement.transient_bytes,
            host_bytes=placement.host_bytes,
            blocks={
                "decoder": {"resident": len(spec.blocks) - streamed, "streamed": streamed},
                "vision": {"resident": 0, "streamed": len(vision.config.windowed) if vision else 0},
            },
            settings=settings,
            automatic=[name for name in settings if getattr(options, name, None) in (None, "auto")],
            hints=list(self._hints(placement)) if streamed else [],
            notes=list(self.notes),
            placement=placement,
        )

    def _footprint(self, spec: ModelSpec, runtime_bytes: int) -> Footprint:
        runtime_bytes = max(runtime_bytes, runtime_allowance(spec, self.target, self.options))
        return footprint(spec, self.target, runtime_bytes, self.options)

    def _alternatives(self, runtime_bytes: int) -> Iterator[tuple[str, Footprint]]:
        """What each flag that can save memory would leave to be placed."""
        changes: dict[str, dict[str, Any]] = {
            "--quantize nvfp4": {"quantize": "nvfp4"},
            "--head int8": {"head": "int8"},
            "--head nvfp4": {"head": "nvfp4"},
            **({"--kv-cache k5v4": {"kv_cache": None}} if self.options.kv_cache else {}),
            "--context 32K": {"context": min(SHORT_CONTEXT, self.spec.context)},
            "--text-only": {"text_only": True},
        }
        for flag, change in changes.items():
            with suppress(CheckpointError):  # a shape that the format cannot hold
                other = read_model_spec(self.checkpoint, replace(self.options, **change))
                yield flag, self._footprint(replace(other, drafter=self.spec.drafter), runtime_bytes)

    def _hints(self, placement: Plan) -> Iterator[str]:
        needs, streamed = placement.footprint, len(placement.streamed)
        savings = [
            (len(other.streamed), flag)
            for flag, alternative in self._alternatives(needs.runtime_bytes)
            if (other := plan(alternative, self.budgets.device_bytes)) and len(other.streamed) < streamed
        ]
        for fewer, flag in sorted(savings):
            cost = " `glimmer eval` shows its cost in quality." * ("nvfp4" in flag)
            yield f"{flag} would stream {fewer or 'no'} decoder block{'s' * (fewer != 1)} instead of {streamed}.{cost}"
        yield f"No decoder block streams from --vram-budget {as_budget(resident_budget_bytes(needs))} up."

    def _refusal(self, needs: Footprint) -> DoesNotFitError:
        least, have = minimum_budget_bytes(needs), self.budgets.device_bytes
        undrafted = [("--draft none", self._footprint(replace(self.spec, drafter=None), needs.runtime_bytes))]
        others = [*undrafted, *self._alternatives(needs.runtime_bytes)]
        enough = [flag for flag, other in others if minimum_budget_bytes(other) <= have]
        remedy = f"Use --vram-budget {as_budget(least)}"
        if self.budgets.all_that_is_free:
            remedy = f"Close other programs to make room for --vram-budget {as_budget(least)}"
        cause = ""
        if (extra := needs.runtime_bytes - runtime_allowance(self.spec, self.target, self.options)) >= MIB:
            cause = f" This process uses {format_bytes(extra)} more than the allowance for the runtime."
        return DoesNotFitError(
            f"This model needs a budget of at least {format_bytes(least)} ({least} bytes), and has "
            f"{format_bytes(have)}.{cause} {remedy}, or {' or '.join(enough) or 'lower --context'}."
        )


def plan_from_headers(
    model: str, checkpoint: Checkpoint, options: LoadOptions, device_gb_s: float | None, link_gb_s: float | None
) -> MemoryPlan:
    target = Target.choose(options)
    with closing(target.meter()) if target.present else nullcontext() as meter:
        budgets = resolve_budgets(options, target, meter)
    planner = Planner(checkpoint, read_model_spec(checkpoint, options), options, target, budgets).drafting(model)
    return replace(planner.plan(), speed=planner.speed(Bandwidths.here(target, device_gb_s, link_gb_s)))
