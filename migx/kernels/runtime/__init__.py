"""Threads, memory and instruction-set dispatch for all kernel families."""
