"""Generate with one more argument, and see what it saved."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anpd import NGramAssistant

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
messages = [{"role": "user", "content": "Write a Python function that reverses the words of a sentence."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

assistant = NGramAssistant()
ids = model.generate(**inputs, max_new_tokens=96, assistant=assistant)

print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(assistant.stats)
