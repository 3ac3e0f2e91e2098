"""A chat of several turns that keeps its cache, so that each turn feeds the model only what is new."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from anpd import NGramAssistant

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
assistant, messages, kept = NGramAssistant(), [], {}

for question in ("Name three uses of copper, briefly.", "Say that again as a numbered list."):
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    result = model.generate(
        **inputs, **kept, max_new_tokens=64, return_dict_in_generate=True, streamer=streamer, assistant=assistant
    )
    kept = dict(result)
    ids = kept.pop("sequences")  # That leaves the cache, under the name by which the next call takes it.
    answer = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(assistant.stats)
