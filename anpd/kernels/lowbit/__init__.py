"""Weights of 4 to 8 bits: their formats, their product, and rounding a matrix to them."""
