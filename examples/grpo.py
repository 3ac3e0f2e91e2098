"""TRL's GRPOTrainer drafts its rollouts once the model is enabled. This needs `pip install trl`."""

import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import anpd

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
assistant = anpd.enable(model)

tasks = ("adds two numbers", "reverses a string")
prompts = [[{"role": "user", "content": f"Write a Python function that {task}."}] for task in tasks]


def has_a_function(completions, **_):
    return [float("def " in completion[0]["content"]) for completion in completions]


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder, max_steps=2, per_device_train_batch_size=4, num_generations=4, max_completion_length=32,
        use_cpu=True, bf16=False, save_strategy="no", report_to=[],
    )  # fmt: skip
    GRPOTrainer(model, has_a_function, config, Dataset.from_dict({"prompt": prompts})).train()
print(assistant.stats)
