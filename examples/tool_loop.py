"""An agent says much the same thing at every step. With a memory, later steps take fewer passes."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anpd import Memory, NGramAssistant

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
memory = Memory(tokenizer=tokenizer)
assistant = NGramAssistant(memory=memory, draft_tokens=15)
WEATHER = {"Oslo": "snow, -3 C", "Lima": "cloud, 19 C", "Madrid": "sun, 27 C"}  # the tool


def say(messages):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=40, assistant=assistant)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


results, passes = [], []
for city in WEATHER:
    messages = [
        {"role": "user", "content": "Weather in Paris?"},
        {"role": "assistant", "content": '{"tool": "weather", "city": "Paris"}'},
        {"role": "user", "content": f"Weather in {city}?"},
    ]
    call = say(messages)
    passes.append(assistant.stats.passes)
    result = WEATHER.get(json.loads(call)["city"], "unknown")
    report = say([{"role": "user", "content": f"Write a short weather report for {city}: {result}."}])
    results.append(result)
    passes[-1] += assistant.stats.passes
    print(call, report, sep="\n")
    print(passes[-1], "passes")

memory.save("agent.memory")  # Memory.load("agent.memory") starts the next run warm.
