"""A drafter of your own. This one guesses that a count goes on: after "6, 7," comes " 8, 9,"."""

import re

from transformers import AutoModelForCausalLM, AutoTokenizer

from anpd import Assistant, DraftTree

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


class Counting:
    def start(self, context):
        self.ids = context.prompt.tolist()

    def observe(self, result):
        self.ids += result.tokens.tolist()

    def draft(self, budget):
        found = re.search(r"(\d+),$", tokenizer.decode(self.ids[-8:]))
        guess = "".join(f" {int(found[1]) + step}," for step in range(1, 9)) if found else ""
        return DraftTree.chain(self.ids[-1], tokenizer.encode(guess)[:budget], chance=0.9)


assistant = Assistant(Counting)
output = model.generate(**tokenizer("1, 2, 3, 4, 5,", return_tensors="pt"), max_new_tokens=80, assistant=assistant)
print(tokenizer.decode(output[0]), assistant.stats, sep="\n")
