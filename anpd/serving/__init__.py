"""OpenAI's API for one model, with drafts. Needs the `serve` extra."""
