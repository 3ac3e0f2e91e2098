"""Reading a GGUF file as a transformers model and tokenizer."""
