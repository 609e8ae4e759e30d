"""Keeps Inductor from generating its own loops for the operators that migx runs faster."""
