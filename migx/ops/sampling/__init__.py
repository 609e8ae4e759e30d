"""The operators that sample an input at points that other inputs give."""
