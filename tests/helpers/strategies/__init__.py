"""Hypothesis strategies, in one module for each operator family."""

from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)
