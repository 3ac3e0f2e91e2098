"""A pipeline passes the assistant on, and each row of a batch gets its own drafts."""

import torch
from transformers import pipeline

from anpd import NGramAssistant

pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
pipe.tokenizer.padding_side = "left"
tasks = ("adds two numbers", "reverses a string", "finds the largest item of a list")
chats = [[{"role": "user", "content": f"Write a Python function that {task}."}] for task in tasks]

assistant = NGramAssistant()
answers = pipe(chats, batch_size=3, max_new_tokens=48, do_sample=False, assistant=assistant)
for (answer,) in answers:
    print(answer["generated_text"][-1]["content"], end="\n\n")
print(assistant.stats)
