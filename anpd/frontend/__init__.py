"""What the commands and the server share: loading a model, and streaming its text."""
