"""Loading a model with packed weights: from a GGUF file, or by rounding a checkpoint."""
