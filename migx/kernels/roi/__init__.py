"""RoiAlign and its gradient."""
