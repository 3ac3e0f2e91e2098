"""Run a transformers model over a draft and roll it back. Nothing here decides which tokens are accepted.

The folders import one way: `verify` uses `patch`, which uses `cache`, which uses `replay`.
"""
