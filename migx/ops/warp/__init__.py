"""Warps by matrices and by coordinate maps, and the splines that they sample."""
