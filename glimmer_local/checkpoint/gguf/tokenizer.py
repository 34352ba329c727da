"""tokenizer.json and its companions, rebuilt from a GGUF file's metadata."""

import json
from typing import Any

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.gguf.header import Strings

# llama.cpp's types of tokens that are matched whole, before any splitting.
CONTROL = 3
USER_DEFINED = 4

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The o200k split, which a file only names. llama.cpp approximates it, and differs on Devanagari, Thai and Arabic.
SPLIT_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",  # a word that ends in lower case
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",  # a word in capitals
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",  # punctuation
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def named_tokens(metadata: ConfigReader) -> ConfigReader:
    """The part of tokenizer_config.json that a chat template uses."""
    tokens = list(_read_strings(metadata, "tokens"))
    named = {f"{name}_token": tokens[_token_id(metadata, name)] for name in ("bos", "eos")}
    return ConfigReader(named, metadata.origin)


def stop_ids(metadata: ConfigReader) -> list[int]:
    """Converters disagree on which stop token is "eos", so both count. The engine applies Muse Glimmer's own rule."""
    listed = {_token_id(metadata, name) for name in ("eos", "eot") if metadata.get(f"tokenizer.ggml.{name}_token_id")}
    return sorted(listed)


def tokenizer_json(metadata: ConfigReader) -> str:
    """A byte-level BPE tokenizer, as the tokenizers library saves one."""
    metadata.choice("tokenizer.ggml.model", ["gpt2"])
    metadata.choice("tokenizer.ggml.pre", ["llama4", "gpt-4o"])
    tokens = list(_read_strings(metadata, "tokens"))
    added_tokens = _added_tokens(metadata, tokens)
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = list(_read_strings(metadata, "merges"))
    if not all(merge.replace(" ", "") in vocabulary for merge in merges):  # The library might panic on such a merge.
        raise metadata.refuse("tokenizer.ggml.merges", "merges that give tokens")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False}
    return json.dumps(
        {
            "added_tokens": added_tokens,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "post_processor": _bos_post_processor(tokens, _token_id(metadata, "bos")),
            "decoder": byte_level,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges},
        }
    )


def _added_tokens(metadata: ConfigReader, tokens: list[str]) -> list[dict[str, Any]]:
    token_types = metadata.get("tokenizer.ggml.token_type")
    if not isinstance(token_types, list) or len(token_types) != len(tokens):
        raise metadata.refuse("tokenizer.ggml.token_type", "one for each token")
    matched_exactly = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        {"id": token_id, "content": token, "special": token_type == CONTROL, **matched_exactly}
        for token_id, (token, token_type) in enumerate(zip(tokens, token_types, strict=True))
        if token_type in (CONTROL, USER_DEFINED) and token
    ]


def _bos_post_processor(tokens: list[str], bos_id: int) -> dict[str, Any]:
    """The step that puts the BOS token before a text, when special tokens are asked for."""
    bos_then_text = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": bos_then_text,
        "pair": bos_then_text,
        "special_tokens": {"bos": {"id": "bos", "ids": [bos_id], "tokens": [tokens[bos_id]]}},
    }


def _read_strings(metadata: ConfigReader, name: str) -> Strings:
    key = f"tokenizer.ggml.{name}"
    strings = metadata.get(key)
    if not isinstance(strings, Strings):
        raise metadata.refuse(key, "a list of strings")
    return strings


def _token_id(metadata: ConfigReader, name: str) -> int:
    vocabulary_size = _read_strings(metadata, "tokens").count
    return metadata.integer(f"tokenizer.ggml.{name}_token_id", least=0, most=vocabulary_size - 1)
