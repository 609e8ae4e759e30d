"""Vector primitives, which the ukernels of every family use."""
