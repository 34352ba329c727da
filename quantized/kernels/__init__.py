"""Matrix products three ways: a PyTorch twin, Numba for CPUs and Triton for GPUs."""
