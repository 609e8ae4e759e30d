"""Warps: sampling at positions that a matrix or a coordinate map gives."""
