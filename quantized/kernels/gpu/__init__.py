"""Generated CUDA for products on tensor cores, and Triton for the rest."""

import os

# The kernels count on fused multiply-adds. Unless this is set, Triton 3.9 warns, and 3.10 is to stop fusing.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# Beyond this, cuBLAS on expanded tiles is faster than Triton's products.
# It is defined here so that planning need not import Triton.
TRITON_TOKENS = 64
