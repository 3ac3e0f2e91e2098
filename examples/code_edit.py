"""An edit changes little, so the old file is a good prediction of the new one."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anpd import NGramAssistant

old_file = """```python
def shipping_cost(weight, express):
    cost = 4.5 + 1.2 * weight
    if weight > 20:
        cost += 15
    if express:
        cost *= 1.5
    return round(cost, 2)
```"""

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
messages = [{"role": "user", "content": f"Rename cost to price, and show the function.\n{old_file}"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

assistant = NGramAssistant(prediction=old_file, tokenizer=tokenizer)
ids = model.generate(**inputs, max_new_tokens=72, assistant=assistant)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(assistant.stats)
