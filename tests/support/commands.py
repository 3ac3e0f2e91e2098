"""What the tests of several commands share."""

import json

import torch
import zoo

from anpd import Memory
from anpd.cli.main import main
from anpd.ngram.memory import corpus_of
from anpd.ngram.tree import NgramTable

PROMPTS = [
    {"category": "café", "prompt": "one two\u2028one two"},
    {"category": "[red]\x1b[2J", "prompt": "three"},
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}.{{ m.content }}.{% endfor %}"
    "{% if add_generation_prompt %}assistant.{% endif %}"
)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in PROMPTS)


def plain_answer(turns, tokens, name="llama"):
    tokenizer = zoo.tokenizer()
    inputs = tokenizer.apply_chat_template(
        turns, chat_template=TEMPLATE, add_generation_prompt=True, return_tensors="pt"
    )
    ids = zoo.build(name).generate(**inputs, max_new_tokens=tokens)
    return tokenizer.decode(ids[0, -tokens:], skip_special_tokens=True)


def bench(folder, prompts, tmp_path, *flags):
    saved = tmp_path / "out.json"
    assert main(["bench", folder, "--prompts", prompts, "--only", "anpd", "--json", str(saved), *flags]) == 0
    return json.loads(saved.read_text())["summary"]


def learnt(path):
    return sorted(entry.tobytes() for entry in corpus_of(Memory.load(path)).table.entries if entry["key"])


def save_model(path, name="llama", **changes):
    zoo.build(name, torch.float32, **changes).save_pretrained(path)
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return str(path)


def tokens_in(path):
    return corpus_of(Memory.load(path)).tokens


def knows(memory, start):
    return NgramTable(range(start, start + 20), memory=memory).grow(1).tokens[1] == start + 20
