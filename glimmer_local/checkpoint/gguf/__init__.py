"""GGUF files, presented under the names and settings that transformers would give them."""
