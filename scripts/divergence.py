"""Measure how far quantised models are from their original, as the mean KL divergence of the next token.

python scripts/divergence.py HuggingFaceTB/SmolLM2-1.7B-Instruct q4_0.gguf q4_k_m.gguf

The text is the original's own answers to one of the bench's prompts in each category.
"""

import sys

import torch

import anpd
from anpd.cli.prompts import BUILT_IN, read_prompts
from anpd.model.packed import PackedTensor


def answers(model, tokenizer):
    """Each text, with the length of its prompt."""
    for prompt in read_prompts(BUILT_IN, 1):
        chat = [{"role": "user", "content": prompt.text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        yield model.generate(**inputs, max_new_tokens=96, do_sample=False), inputs.input_ids.shape[1]


@torch.no_grad()
def log_chances(model, texts):
    return torch.cat([model(ids[:, :-1]).logits[0, start - 1 :].float().log_softmax(-1) for ids, start in texts])


def divergence(exact, other):
    return f"{(exact.exp() * (exact - other)).sum(-1).mean():.4f}"


def expanded(model):
    for module in model.modules():
        if isinstance(getattr(module, "weight", None), PackedTensor):
            module.weight = torch.nn.Parameter(module.weight.dequantize(torch.float32))
    return model.float()


def main(name, *files):
    model = anpd.load_model(name)
    texts = list(answers(model, anpd.load_tokenizer(name)))
    original = log_chances(model.float(), texts)
    print("| Weights | From the original | From itself in float32 |\n| --- | --- | --- |")
    for source, bits in [*((name, bits) for bits in (4, 6, 8)), *((file, None) for file in files)]:
        model = anpd.load_model(source, bits)
        ours = log_chances(model, texts)
        own = "" if bits else divergence(log_chances(expanded(model), texts), ours)
        print(f"| {f'`bits={bits}`' if bits else source} | {divergence(original, ours)} | {own} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
