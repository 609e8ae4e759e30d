"""Triton kernels. Sizes are run-time arguments, each output has one owner, and no sum uses floating-point atomics."""
