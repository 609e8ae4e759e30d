"""Resizes two axes of an image in one pass: uint8 in fixed point, and the preprocessing of any dtype."""
