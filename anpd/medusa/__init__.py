"""Medusa heads (arXiv 2401.10774): what they compute, their files, and how to train them."""
