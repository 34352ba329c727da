"""Generated CUDA for products on tensor cores, and Triton for the rest."""

# Beyond this, cuBLAS on expanded tiles is faster than Triton's products.
# It is defined here so that planning need not import Triton.
TRITON_TOKENS = 64
