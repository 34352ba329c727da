"""tokenizer.json and its companions, rebuilt from a GGUF file's metadata."""

import json
from typing import Any

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.gguf.header import Strings

CONTROL, USER_DEFINED = 3, 4
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The o200k split, which a file only names. llama.cpp approximates it, and differs on Devanagari, Thai and Arabic.
SPLIT = "|".join(
    [
        *(f"{_LEAD}{_UPPER}{capitals}{_LOWER}{rest}{_CLITIC}" for capitals, rest in ("*+", "+*")),
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def strings(metadata: ConfigReader, key: str) -> Strings:
    if not isinstance(value := metadata.get(f"tokenizer.ggml.{key}"), Strings):
        raise metadata.refuse(f"tokenizer.ggml.{key}", "a list of strings")
    return value


def token_id(metadata: ConfigReader, name: str) -> int:
    return metadata.integer(f"tokenizer.ggml.{name}_token_id", least=0, most=strings(metadata, "tokens").count - 1)


def named_tokens(metadata: ConfigReader) -> ConfigReader:
    tokens = list(strings(metadata, "tokens"))
    return ConfigReader({f"{name}_token": tokens[token_id(metadata, name)] for name in ("bos", "eos")}, metadata.origin)


def stop_ids(metadata: ConfigReader) -> list[int]:
    """Converters disagree on which of the two is "eos". `<|eom|>` is never one, whatever the file says."""
    listed = {token_id(metadata, name) for name in ("eos", "eot") if metadata.get(f"tokenizer.ggml.{name}_token_id")}
    return [
        number
        for number, token in enumerate(strings(metadata, "tokens"))
        if token in ("<|end_of_text|>", "<|eot|>") or (number in listed and token != "<|eom|>")
    ]


def tokenizer_json(metadata: ConfigReader) -> str:
    metadata.choice("tokenizer.ggml.model", ["gpt2"])
    metadata.choice("tokenizer.ggml.pre", ["llama4", "gpt-4o"])
    tokens, kinds = list(strings(metadata, "tokens")), metadata.get("tokenizer.ggml.token_type")
    if not isinstance(kinds, list) or len(kinds) != len(tokens):
        raise metadata.refuse("tokenizer.ggml.token_type", "one for each token")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = list(strings(metadata, "merges"))
    if not all(merge.replace(" ", "") in vocabulary for merge in merges):  # the library might panic
        raise metadata.refuse("tokenizer.ggml.merges", "merges that give tokens")
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": kind == CONTROL, **plain}
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (CONTROL, USER_DEFINED) and token
    ]
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": False}
    return json.dumps(
        {
            "added_tokens": added,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes_]},
            "post_processor": _adding_bos(tokens, token_id(metadata, "bos")),
            "decoder": bytes_,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges},
        }
    )


def _adding_bos(tokens: list[str], bos: int) -> dict[str, Any]:
    first, text = {"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"bos": {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}}
    return {"type": "TemplateProcessing", "single": [first, text], "pair": [first, text], "special_tokens": special}
