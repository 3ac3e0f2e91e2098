"""Between a conversation and a model: messages and tools go into a prompt, and the reply is read back."""
