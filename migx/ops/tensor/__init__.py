"""The tensor operators, which NumPy computes."""
