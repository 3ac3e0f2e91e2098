"""Continuous batching: many requests decode together, and each gets the answer that it would get alone."""
