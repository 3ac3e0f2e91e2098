"""A chat of several turns. With the prompt cache, each turn reads only what is new."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from anpd import NGramAssistant

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
assistant, messages = NGramAssistant(prompt_cache=True), []

for question in ("Name three uses of copper, briefly.", "Say that again as a numbered list."):
    # Earlier messages may be edited or dropped too. The cache serves only the prefix that is still the same.
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ids = model.generate(**inputs, max_new_tokens=64, streamer=streamer, assistant=assistant)
    answer = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(assistant.stats)
