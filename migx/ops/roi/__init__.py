"""The RoiAlign operators."""
