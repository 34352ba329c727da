"""Products on tensor cores for up to 256 tokens, in CUDA that is generated from each format's `decode`.

`product.cu` is the kernel, `source` writes what it includes, `compiler` builds it and `driver` launches it.
Importing these needs neither cuda-bindings nor a GPU.
"""
