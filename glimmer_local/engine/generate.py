"""One request, from messages to a reply, as a stream of events."""

import time
from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import asdict, dataclass

from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.engine.memory_guard import Profiler
from glimmer_local.engine.runner import Runner
from glimmer_local.engine.speculate import Decoding, DraftCounts
from glimmer_local.engine.timing.throughput import Benchmark, measure
from glimmer_local.errors import CheckpointError, ContextError
from glimmer_local.events import Draft, Event, Finished, Progress, Reply, Timings, Token, Usage
from glimmer_local.media.picture import Picture
from glimmer_local.options import RequestOptions
from glimmer_local.prompt.builder import Prompt, PromptBuilder
from glimmer_local.prompt.tokenizer import encoding_bytes
from glimmer_local.prompt.tools import Tool, read_tools
from glimmer_local.reply.splitter import ReplySplitter
from glimmer_local.sampling.constraints import ConstrainedDecoder, Constraints, Rule
from glimmer_local.sampling.grammar_masks import GrammarMasks
from glimmer_local.sampling.sample import Sampler, check_finite, top_logprobs

ALWAYS_COUNTED = 1 << 16  # tokens. Up to here an exact count is cheap, and makes a better message.


@dataclass(frozen=True)
class Prepared:
    """A request that has been checked and tokenized. It can wait its turn in little memory."""

    prompt: Prompt
    options: RequestOptions
    tools: dict[str, Tool]
    constraints: Constraints | None

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt.token_ids)


@dataclass(frozen=True)
class Engine:
    runner: Runner
    decoding: Decoding
    prompts: PromptBuilder
    grammar_masks: GrammarMasks
    defaults: ConfigReader  # generation_config.json
    stop_ids: frozenset[int]
    load_s: float
    profiler: Profiler

    @property
    def context(self) -> int:
        return self.runner.spec.context

    def prepare(
        self, messages: object, tools: object, options: RequestOptions, alone: bool = True, spare_bytes: float = 0
    ) -> Prepared:
        """Unless it is `alone`, it touches nothing that a running request uses.

        New images that can be decoded in `spare_bytes` are, to find damage now.
        """
        declared = read_tools(tools)
        with self.profiler.running("prefill") if alone else nullcontext():
            text, pictures = self.prompts.render(messages, options, self._screen, declared)
            constraints = Constraints.of(options, declared, self.prompts.has_channels)
            image_tokens = self.prompts.image_tokens(pictures)
            self._screen(text, image_tokens)
            if alone:
                needed = encoding_bytes(len(text) + 4 * image_tokens)
                self.runner.room.require(needed, "Tokenizing the prompt", "Shorten it")
            prompt = self.prompts.encode(text, pictures)
            if len(prompt.token_ids) >= self.context:
                raise self._too_long(len(prompt.token_ids), bool(pictures))
        self._check_ids(prompt.token_ids)
        for picture in (one for one in pictures if isinstance(one, Picture)):
            if picture.decode_bytes <= spare_bytes and picture.digest not in self.runner.features:
                picture.check()
        return Prepared(prompt, options, declared if options.tool_choice != "none" else {}, constraints)

    def generate(self, request: Prepared) -> Generator[Event, None, None]:
        with self.profiler.running("prefill"):
            finished = yield from self._reply(request)
        yield finished

    def every_logit(self, token_ids: list[int]) -> Generator[Progress | Tensor, None, None]:
        if len(token_ids) > self.context:
            raise self._too_long(len(token_ids), has_images=False)
        self._check_ids(token_ids)
        with self.profiler.running("prefill"):
            for item in self.runner.every_logit(token_ids):
                if isinstance(item, Tensor):
                    check_finite(item)
                yield item

    def bench(
        self, prompt_tokens: int, new_tokens: int, rounds: int, latencies: bool, transient_bytes: int
    ) -> Generator[Progress | Benchmark, None, None]:
        with self.profiler.running("prefill"):
            yield from measure(self.runner, prompt_tokens, new_tokens, rounds, latencies, transient_bytes)

    def _check_ids(self, token_ids: list[int]) -> None:
        if not token_ids or not all(0 <= token < self.runner.spec.vocabulary for token in token_ids):
            raise CheckpointError("The tokenizer and template do not match the weights. Download the model again.")

    def _screen(self, text: str, image_tokens: int = 0) -> None:
        """A rough count, which takes little memory and stops early, comes before the real one."""
        about = image_tokens + self.prompts.tokenizer.rough_count(text, self.context)
        if about > max(1.01 * self.context, ALWAYS_COUNTED):
            raise self._too_long(about, image_tokens > 0, "about ")

    def _too_long(self, count: int, has_images: bool, about: str = "") -> ContextError:
        message = (
            f"The prompt has {about}{count:,} tokens, and the context holds {self.context:,} with the reply. "
            f"Shorten the prompt{', lower --image-max-tokens' * has_images} or raise --context."
        )
        return ContextError(message, count, self.context)

    def _steering(self, constraints: Constraints | None) -> tuple[Rule | None, Callable[[int], None]]:
        """What to make of each step's logits, and whom to tell of the token that was drawn."""
        if constraints is None:
            return None, lambda _: None
        if any(constraints.recipients.values()):
            self.runner.room.require(self.grammar_masks.bytes_to_build, "Enforcing a schema", "Raise --vram-budget")
        steering = ConstrainedDecoder(constraints, self.prompts.tokenizer, self.stop_ids, self.grammar_masks)
        return lambda logits: steering.rule(logits), steering.drawn

    def _reply(self, request: Prepared) -> Generator[Event, None, Finished]:
        prompt, options, tokenizer = request.prompt, request.options, self.prompts.tokenizer
        sampler, (steer, drawn) = Sampler.for_request(options, self.defaults), self._steering(request.constraints)
        splitter = ReplySplitter(tokenizer, request.tools, options.stop, options.parallel_tool_calls)
        end = min(self.context, len(prompt.token_ids) + (options.max_tokens or self.context))
        started = time.perf_counter()
        boundaries = [after for after, token in enumerate(prompt.token_ids, start=1) if token in self.stop_ids]
        prefilled = yield from self.runner.prefill(prompt, boundaries)
        self.profiler.enter("decode")
        token_ids, logprobs, tally = [], [], DraftCounts()
        for token, logits in self.decoding.tokens(prompt.token_ids, prefilled.logits, sampler, end, tally, steer):
            token_ids.append(token)
            ended = token in self.stop_ids
            last_token_at = time.perf_counter()
            if len(token_ids) == 1:  # only now has the host waited for a GPU's prefill
                first_token_at = last_token_at
            pieces = [] if ended else splitter.feed(token)
            if options.logprobs:
                logprobs.append(top_logprobs(logits, options.logprobs))
            if options.each_token:
                own = float(logits.log_softmax(0)[token]) if options.logprobs else None
                channel = "header" if ended or token in tokenizer.special_ids else splitter.channel
                yield Token(token, channel, own, logprobs[-1] if logprobs else [])
            del logits  # or it would keep all of its pass's rows through the next
            yield from pieces
            if ended or splitter.stops.found:
                break
            drawn(token)
        yield from splitter.finish(whole=ended)
        image_tokens = sum(len(image.positions) for image in prompt.images)
        prefill_s = first_token_at - started - prefilled.vision_s
        decode_s = last_token_at - first_token_at
        reply = Reply(
            content=splitter.content,
            reasoning=splitter.reasoning,
            finish_reason="length"
            if not (ended or splitter.stops.found)
            else "tool_calls"
            if splitter.calls
            else "stop",
            prompt_token_ids=prompt.token_ids,
            token_ids=token_ids,
            logprobs=logprobs,
            usage=Usage(len(prompt.token_ids), prefilled.cached_tokens, image_tokens, len(token_ids)),
            timings=Timings(self.load_s, prefilled.vision_s, prefill_s, decode_s),
            draft=Draft(tally.proposed, tally.accepted, tally.passes),
            tool_calls=list(map(asdict, splitter.calls)),
        )
        return Finished(reply, splitter.stops.found)


def stop_ids(defaults: ConfigReader, prompts: PromptBuilder) -> frozenset[int]:
    """Without a generation config: the tokenizer's end token, and Muse Glimmer's end of turn, which only that lists."""
    listed = defaults.get("eos_token_id")
    if listed is None:
        names = (prompts.template.tokens.get("eos_token") or "", "<|eot|>")
        return frozenset(number for name in names if (number := prompts.tokenizer.id_of(name)) is not None)
    ids = listed if isinstance(listed, list) else [listed]
    if not all(type(number) is int for number in ids):
        raise defaults.refuse("eos_token_id", "a token id or a list of them")
    return frozenset(ids)
