"""One request, from messages to a reply, as a stream of events."""

import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.engine.profile import Profiler
from glimmer_local.engine.runner import Runner
from glimmer_local.engine.sample import Sampler, check_finite, top_logprobs
from glimmer_local.engine.speculate import Decoding, Tally
from glimmer_local.errors import CheckpointError, ContextError
from glimmer_local.events import Draft, Event, Finished, Progress, Reply, Timings, Usage
from glimmer_local.options import RequestOptions
from glimmer_local.prompt.builder import Prompt, PromptBuilder
from glimmer_local.prompt.channels import ReplySplitter
from glimmer_local.prompt.tokenizer import encoding_bytes
from glimmer_local.settings import Settings

ALWAYS_COUNTED = 1 << 16  # tokens. Up to here an exact count is cheap, and makes a better message.


@dataclass(frozen=True)
class Engine:
    runner: Runner
    decoding: Decoding
    prompts: PromptBuilder
    defaults: Settings  # generation_config.json
    stop_ids: frozenset[int]
    load_s: float
    profiler: Profiler

    @property
    def context(self) -> int:
        return self.runner.blueprint.context

    def prepare(self, messages: object, options: RequestOptions) -> Prompt:
        with self.profiler.running("prefill"):
            text, pictures = self.prompts.render(messages, options, self._screen)
            image_tokens = self.prompts.image_tokens(pictures)
            self._screen(text, image_tokens)
            self.runner.room.require(
                encoding_bytes(len(text) + 4 * image_tokens), "Tokenizing the prompt", "Shorten it"
            )
            prompt = self.prompts.encode(text, pictures)
            if len(prompt.token_ids) >= self.context:
                raise self._too_long(f"{len(prompt.token_ids):,}", bool(pictures))
        self._check_ids(prompt.token_ids)
        return prompt

    def generate(self, prompt: Prompt, options: RequestOptions) -> Generator[Event, None, None]:
        with self.profiler.running("prefill"):
            reply = yield from self._reply(prompt, options)
        yield Finished(reply)

    def every_logit(self, token_ids: list[int]) -> Generator[Progress | Tensor, None, None]:
        if len(token_ids) > self.context:
            raise self._too_long(f"{len(token_ids):,}", has_images=False)
        self._check_ids(token_ids)
        with self.profiler.running("prefill"):
            for item in self.runner.every_logit(token_ids):
                if isinstance(item, Tensor):
                    check_finite(item)
                yield item

    def _check_ids(self, token_ids: list[int]) -> None:
        if not token_ids or not all(0 <= token < self.runner.blueprint.vocabulary for token in token_ids):
            raise CheckpointError("The tokenizer and template do not match the weights. Download the model again.")

    def _screen(self, text: str, image_tokens: int = 0) -> None:
        """A rough count, which takes little memory and stops early, comes before the real one."""
        about = image_tokens + self.prompts.tokenizer.rough_count(text, self.context)
        if about > max(1.01 * self.context, ALWAYS_COUNTED):
            raise self._too_long(f"about {about:,}", image_tokens > 0)

    def _too_long(self, count: str, has_images: bool) -> ContextError:
        return ContextError(
            f"The prompt has {count} tokens, and the context holds {self.context:,} with the reply. "
            f"Shorten the prompt{', lower --image-max-tokens' * has_images} or raise --context."
        )

    def _reply(self, prompt: Prompt, options: RequestOptions) -> Generator[Event, None, Reply]:
        sampler, splitter = Sampler.for_request(options, self.defaults), ReplySplitter(self.prompts.tokenizer)
        end = min(self.context, len(prompt.token_ids) + (options.max_tokens or self.context))
        started = time.perf_counter()
        boundaries = [after for after, token in enumerate(prompt.token_ids, start=1) if token in self.stop_ids]
        prefilled = yield from self.runner.prefill(prompt, boundaries)
        self.profiler.enter("decode")
        token_ids, logprobs, tally, first_token_at = [], [], Tally(), time.perf_counter()
        cap = self.context if options.max_reasoning_tokens is None else options.max_reasoning_tokens
        forced = deque(splitter.to_the_answer(cap))
        for token, logits in self.decoding.tokens(prompt.token_ids, prefilled.logits, sampler, end, tally, forced):
            token_ids.append(token)
            if options.logprobs:
                logprobs.append(top_logprobs(logits, options.logprobs))
            last_token_at = time.perf_counter()
            if token in self.stop_ids:
                break
            if event := splitter.feed(token):
                yield event
            if not forced:
                forced += splitter.to_the_answer(cap)
        image_tokens = sum(len(image.positions) for image in prompt.images)
        prefill_s = first_token_at - started - prefilled.vision_s
        decode_s = last_token_at - first_token_at if len(token_ids) > 1 else 0.0
        return Reply(
            content=splitter.content,
            reasoning=splitter.reasoning,
            finish_reason="stop" if token in self.stop_ids else "length",
            prompt_token_ids=prompt.token_ids,
            token_ids=token_ids,
            logprobs=logprobs,
            usage=Usage(len(prompt.token_ids), prefilled.cached_tokens, image_tokens, len(token_ids)),
            timings=Timings(self.load_s, prefilled.vision_s, prefill_s, decode_s),
            draft=Draft(tally.proposed, tally.accepted, tally.passes),
        )


def stop_ids(defaults: Settings, prompts: PromptBuilder) -> frozenset[int]:
    """Without a generation config: the tokenizer's end token, and Muse Glimmer's end of turn, which only that lists."""
    listed = defaults.get("eos_token_id")
    if listed is None:
        names = (prompts.template.tokens.get("eos_token") or "", "<|eot|>")
        return frozenset(number for name in names if (number := prompts.tokenizer.id_of(name)) is not None)
    ids = listed if isinstance(listed, list) else [listed]
    if not all(type(number) is int for number in ids):
        raise defaults.refuse("eos_token_id", "a token id or a list of them")
    return frozenset(ids)
