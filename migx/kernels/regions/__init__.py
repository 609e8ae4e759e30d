"""RoiPool, rotated and position-sensitive RoiAlign, and the pasting of masks."""
