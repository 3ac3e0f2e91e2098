"""`transformers serve`, with drafts and predicted outputs. Needs the `serve` extra."""
