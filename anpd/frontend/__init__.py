"""What the commands and the server share: loading a model, streaming its text, and reusing earlier prompts."""
