"""Keeps a reply to what its request demands: a cap on reasoning, a schema for the answer, a tool that must be called.

The rules are written as the course of a turn. Each `yield` says what the next token may be, and receives the one drawn.
Drafts need no care of their own, since every token is drawn after the one before it has been received.
"""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from glimmer_local.errors import InputError
from glimmer_local.options import RequestOptions
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.prompt.tools import Tool
from glimmer_local.reply.grammars import answer_grammar, call_grammar
from glimmer_local.sampling.grammar_masks import GrammarMasks, checked_grammar

Rule = Callable[[Tensor], Tensor]  # from the model's logits to those that are drawn from


@dataclass(frozen=True)
class Constraints:
    recipients: dict[str, str | None]  # whom the model may address besides itself, and the grammar for each
    reasoning_tokens: float
    several_calls: bool

    @classmethod
    def of(cls, options: RequestOptions, tools: Mapping[str, Tool], has_channels: bool) -> "Constraints | None":
        """None if the model is free to write what it will."""
        choice, schema, cap = options.chosen_tool or options.tool_choice, options.schema, options.max_reasoning_tokens
        if options.chosen_tool and options.chosen_tool not in tools:
            raise InputError(f"tool_choice names {options.chosen_tool!r:.140}, which is not one of the tools.")
        if (forced := bool(options.chosen_tool) or choice == "required") and not tools:
            raise InputError("tool_choice requires a call, and there are no tools. Give some.")
        callable_tools = [tools[options.chosen_tool]] if options.chosen_tool else tools.values()
        recipients: dict[str, str | None] = {
            tool.name: checked_grammar(call_grammar(tool), f"The schema of {tool.name}")
            if forced or tool.strict
            else None
            for tool in callable_tools
            if options.tool_choice != "none"
        }
        if schema is not None:
            recipients["user"] = checked_grammar(answer_grammar(schema, "" if has_channels else " "), "The schema")
        if forced:
            recipients.pop("user", None)
        else:
            recipients.setdefault("user", None)
        several = options.parallel_tool_calls and not options.chosen_tool
        limits_tools = bool(tools) and (options.tool_choice != "auto" or not several)
        if any(recipients.values()) or limits_tools or (has_channels and cap is not None):
            return cls(recipients, math.inf if cap is None else cap, several)
        return None


class ConstrainedDecoder:
    def __init__(
        self, constraints: Constraints, tokenizer: Tokenizer, stop_ids: frozenset[int], grammar_masks: GrammarMasks
    ) -> None:
        self._demands, self._tokenizer, self._guidance = constraints, tokenizer, grammar_masks
        names = ("<|message|>", "<|eom|>", "<|start|>")
        self._body, self._more, self._start = (
            [n] if (n := tokenizer.id_of(name)) is not None else [] for name in names
        )
        self._stops = sorted(stop_ids, key=lambda number: number != tokenizer.id_of("<|eot|>"))
        self._course = self._turn()
        self.rule: Rule = next(self._course)

    def drawn(self, token: int) -> None:
        """Any token but a stop token."""
        self.rule = self._course.send(token)

    def _turn(self) -> Generator[Rule, int, None]:
        recipients, left = dict(self._demands.recipients), self._demands.reasoning_tokens
        if not self._body:
            yield from self._message(recipients["user"], self._stops)
        while True:
            headers = {name: f" to={name}<|message|>" for name in (*recipients, *["self"] * (left > 0))}
            if (recipient := (yield from self._one_of(headers))) == "self":
                left -= max(1, (yield from self._reasoning(left)))
                if "user" not in recipients:  # a model that would rather answer goes on writing to itself instead
                    left = 0
            else:
                only = recipients[recipient] is not None if recipient == "user" else not self._demands.several_calls
                yield from self._message(recipients[recipient], self._stops + self._more * (not only))
                if recipients.get("user"):
                    del recipients["user"]  # an answer after a call would be made up, and could not be kept apart
            yield from self._one_of({"": "<|start|>assistant"})

    def _one_of(self, texts: Mapping[str, str]) -> Generator[Rule, int, str]:
        """No text's tokens are the start of another's."""
        paths = {name: self._tokenizer.encode(text) for name, text in texts.items()}
        while all(paths.values()):
            token = yield partial(_only, [path[0] for path in paths.values()])
            paths = {name: path[1:] for name, path in paths.items() if path[0] == token}
        return next(iter(paths))

    def _reasoning(self, most: float) -> Generator[Rule, int, int]:
        count, free = 0, partial(_ending, self._more, self._stops + self._start + self._body)
        while (yield free if count < most else partial(_only, self._more)) not in self._more:
            count += 1
        return count

    def _message(self, grammar: str | None, ends: list[int]) -> Generator[Rule, int, None]:
        free = partial(_ending, ends, [number for number in self._more + self._start if number not in ends])
        if grammar is None:
            while (yield free) not in ends:
                pass
            return
        masks = self._guidance.masks(grammar)
        allowed, may_end = next(masks)
        while True:
            allowed[self._stops] = False
            allowed[ends] = may_end
            if (token := (yield partial(_within, allowed, free))) in ends:
                return
            allowed, may_end = masks.send(token)


def _only(ids: list[int], logits: Tensor) -> Tensor:
    kept = torch.full_like(logits, -math.inf)
    kept[ids] = logits[ids]
    return kept


def _ending(ends: list[int], others: list[int], logits: Tensor) -> Tensor:
    """A wish to end in a way that is not allowed goes to the first way that is. Merely barred, a model would ramble."""
    if not ends:
        return logits
    logits = logits.clone()
    logits[ends[0]] = logits[[ends[0], *others]].max()
    logits[others] = -math.inf
    return logits


def _within(allowed: Tensor, rule: Rule, logits: Tensor) -> Tensor:
    return rule(logits).masked_fill(~allowed.to(logits.device), -math.inf)
