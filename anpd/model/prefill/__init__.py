"""Read a prompt in chunks, going on from the longest prefix that the prompt cache holds."""
