"""Several questions about one document, through a pipeline. The document is read only for the first."""

import torch
from transformers import pipeline

import anpd

DOCUMENT = """Notes for the keeper of the lighthouse.

The lamp is lit at sunset and put out at sunrise. It turns once in twenty seconds. Its lens is cleaned every Monday with
a soft cloth and warm water. Spare bulbs are kept in the green box under the stairs.

The fog horn is sounded whenever the far buoy cannot be seen from the gallery. It runs on compressed air, and its tanks
must be drained each evening. If the horn fails, ring the bell by hand once a minute.

The supply boat comes on Thursdays, if the sea allows. It brings food, fuel and the post, and takes the empty drums
away. Leave the list for the next week with its crew. The log is written at noon and at midnight, in ink."""
QUESTIONS = "When is the lamp lit?", "When is the fog horn sounded?", "What does the supply boat bring?"

pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
assistant = anpd.enable(pipe, prompt_cache=True)

for question in QUESTIONS:
    # The document comes first and the question last, since only a common prefix can be reused.
    messages = [{"role": "user", "content": f"{DOCUMENT}\n\nQuestion: {question}"}]
    (result,) = pipe(messages, max_new_tokens=32, do_sample=False, return_full_text=False)
    print(question, result["generated_text"], assistant.stats, sep="\n", end="\n\n")
