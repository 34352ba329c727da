"""From a model's headers and the budgets to a plan, or to a refusal that names a budget that works."""

from collections.abc import Iterator
from contextlib import closing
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

SHORT_CONTEXT = 32 * 1024  # what a hint suggests as `--context 32K`


@dataclass(frozen=True)
class Speed:
    """Decoding speed in tokens a second, as calculated from `rates`."""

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
        if self.speed and "given" in (self.speed.rates.device.source, self.speed.rates.link.source):
            values["speed"] = asdict(self.speed)
        return {"version": self.version} | values


@dataclass(frozen=True)
class Planner:
    checkpoint: Checkpoint
    spec: ModelSpec
    options: LoadOptions
    target: Target
    budgets: Budgets
    drafter: DrafterCheckpoint | None = None
    notes: tuple[str, ...] = ()
    streams_all: bool = False  # The doctor sets this, to check streaming even where every block would fit.

    def drafting(self, model: str) -> "Planner":
        """Add the drafter that `--draft` asks for. `auto` goes without one that cannot be had or would not pay."""
        name = drafter_name(model, self.options.draft)
        if not name:
            if self.options.draft != "ngram" and self.options.draft_depth != "auto":
                raise InputError("--draft-depth needs a drafter. Add --draft, such as --draft ngram.")
            return self
        try:
            drafting = self.with_drafter(open_drafter_headers(name))
        except CheckpointError as error:
            return self.without_drafter(error)
        if self.options.draft != "auto":
            return drafting
        # The bandwidths are typical ones, not measured ones, so that every run decides alike.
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
        """Note why `auto` goes without a drafter. If the user asked for one, the reason is raised."""
        if self.options.draft != "auto":
            raise reason
        notes = (f"The drafter is left out. {reason}",)
        return replace(self, spec=replace(self.spec, drafter=None), drafter=None, notes=notes)

    def speed(self, rates: Bandwidths) -> Speed:
        with_drafter = self._tokens_a_second(self.spec, rates) if self.spec.drafter else None
        without_drafter = self._tokens_a_second(replace(self.spec, drafter=None), rates)
        return Speed(without_drafter or 0.0, with_drafter, rates)

    def plan(self, runtime_bytes: int = 0) -> MemoryPlan:
        """`runtime_bytes` takes the place of the allowance if it is larger."""
        spec = self.spec
        needs = self._footprint(spec, runtime_bytes)
        placement = plan(needs, self.budgets.device_bytes, self.budgets.host_bytes)
        if placement is None:
            raise self._refusal(needs)
        if self.streams_all:
            placement = replace(placement, streamed=tuple(range(len(spec.blocks))))
        settings = self._settings(placement)
        streamed = len(placement.streamed)
        vision_blocks = len(spec.vision.config.windowed) if spec.vision else 0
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
                "vision": {"resident": 0, "streamed": vision_blocks},
            },
            settings=settings,
            automatic=[name for name in settings if getattr(self.options, name, None) in (None, "auto")],
            hints=self._hints(placement) if streamed else [],
            notes=list(self.notes),
            placement=placement,
        )

    def _settings(self, placement: Plan) -> dict[str, str | int]:
        spec = self.spec
        quantizes = any(bank_spec.to_pack for bank_spec in spec.blocks)
        if spec.drafter:
            draft = spec.drafter.name
        elif self.options.draft == "ngram":
            draft = "ngram"
        else:
            draft = "none"
        return {
            "device": str(self.target.where),
            "dtype": str(self.target.dtype).removeprefix("torch."),
            "head": spec.head_format,
            "quantize": self.options.quantize if quantizes else "none",
            "kv_cache": f"k{spec.codec.key_bits}v{spec.codec.value_bits}" if spec.codec else "exact",
            "draft": draft,
            "prefill_chunk": placement.schedule.chunk_rows,
            "prefill_segment": placement.schedule.segment_rows,
            "slots": placement.slots,
        }

    def _tokens_a_second(self, spec: ModelSpec, rates: Bandwidths) -> float | None:
        """It is None if the model does not fit."""
        placement = plan(self._footprint(spec), self.budgets.device_bytes, self.budgets.host_bytes)
        return tokens_a_second(spec, placement, self.target, rates) if placement else None

    def _footprint(self, spec: ModelSpec, runtime_bytes: int = 0) -> Footprint:
        runtime_bytes = max(runtime_bytes, runtime_allowance(spec, self.target, self.options))
        return footprint(spec, self.target, runtime_bytes, self.options)

    def _alternatives(self, runtime_bytes: int) -> Iterator[tuple[str, Footprint]]:
        """Each flag that can save memory, with what the model would need under it."""
        options = self.options
        options_by_flag = {
            "--quantize nvfp4": replace(options, quantize="nvfp4"),
            "--head int8": replace(options, head="int8"),
            "--head nvfp4": replace(options, head="nvfp4"),
        }
        if options.kv_cache:
            options_by_flag["--kv-cache k5v4"] = replace(options, kv_cache=None)
        options_by_flag["--context 32K"] = replace(options, context=min(SHORT_CONTEXT, self.spec.context))
        options_by_flag["--text-only"] = replace(options, text_only=True)
        for flag, changed_options in options_by_flag.items():
            try:
                spec = read_model_spec(self.checkpoint, changed_options)
            except CheckpointError:  # The format cannot hold one of the model's shapes.
                continue
            yield flag, self._footprint(replace(spec, drafter=self.spec.drafter), runtime_bytes)

    def _hints(self, placement: Plan) -> list[str]:
        """The flags that would stream fewer blocks, best first, and the budget at which none streams."""
        needs = placement.footprint
        streamed = len(placement.streamed)
        savings = []
        for flag, other_needs in self._alternatives(needs.runtime_bytes):
            other_placement = plan(other_needs, self.budgets.device_bytes)
            if other_placement and len(other_placement.streamed) < streamed:
                savings.append((len(other_placement.streamed), flag))
        hints = [_describe_saving(flag, streamed, fewer) for fewer, flag in sorted(savings)]
        hints.append(f"No decoder block streams from --vram-budget {as_budget(resident_budget_bytes(needs))} up.")
        return hints

    def _refusal(self, needs: Footprint) -> DoesNotFitError:
        least = minimum_budget_bytes(needs)
        budget = self.budgets.device_bytes
        problem = (
            f"This model needs a budget of at least {format_bytes(least)} ({least} bytes), "
            f"and has {format_bytes(budget)}."
        )
        excess = needs.runtime_bytes - runtime_allowance(self.spec, self.target, self.options)
        if excess >= MIB:
            problem += f" This process uses {format_bytes(excess)} more than the allowance for the runtime."

        if self.budgets.all_that_is_free:
            more_memory = f"Close other programs to make room for --vram-budget {as_budget(least)}"
        else:
            more_memory = f"Use --vram-budget {as_budget(least)}"
        without_drafter = self._footprint(replace(self.spec, drafter=None), needs.runtime_bytes)
        alternatives = [("--draft none", without_drafter), *self._alternatives(needs.runtime_bytes)]
        fitting_flags = [flag for flag, other_needs in alternatives if minimum_budget_bytes(other_needs) <= budget]
        smaller_model = " or ".join(fitting_flags) or "lower --context"
        return DoesNotFitError(f"{problem} {more_memory}, or {smaller_model}.")


def _describe_saving(flag: str, streamed: int, fewer: int) -> str:
    blocks = "block" if fewer == 1 else "blocks"
    hint = f"{flag} would stream {fewer or 'no'} decoder {blocks} instead of {streamed}."
    if "nvfp4" in flag:
        hint += " `glimmer eval` shows its cost in quality."
    return hint


def plan_from_headers(
    model: str, checkpoint: Checkpoint, options: LoadOptions, device_gb_s: float | None, link_gb_s: float | None
) -> MemoryPlan:
    """The plan that `load` would make, with its speed. No weight is read, and the device need not be here."""
    target = Target.choose(options)
    if target.present:
        with closing(target.meter()) as meter:
            budgets = resolve_budgets(options, target, meter)
    else:
        budgets = resolve_budgets(options, target, None)
    spec = read_model_spec(checkpoint, options)
    planner = Planner(checkpoint, spec, options, target, budgets).drafting(model)
    memory_plan = planner.plan()
    speed = planner.speed(Bandwidths.here(target, device_gb_s, link_gb_s))
    return replace(memory_plan, speed=speed)
