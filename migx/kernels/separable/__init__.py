"""Resizing and pooling, as one reduction per axis."""
