"""Run a transformers model over a draft and roll it back. Nothing here decides what is accepted."""
