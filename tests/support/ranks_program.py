"""One of two processes that share a tiny model. Run as: ranks_program.py FOLDER tp_size|pp_size"""

import copy
import sys

import torch
import torch.distributed as dist
import transformers
import zoo
from transformers.distributed import DistributedConfig

import anpd

folder, setting = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**{setting: 2}))
rank, options = dist.get_rank(), zoo.prompt() | {"max_new_tokens": 40}
plain = zoo.build().generate(**options)

# Only one rank's memory knows half of the answer, and the ranks even ask for drafts of different sizes.
memory = anpd.Memory()
if rank == 0:
    zoo.build().generate(**options | {"max_new_tokens": 20}, assistant=anpd.NGramAssistant(memory=memory))
for size in (7 + rank, "auto"):
    assistant = anpd.NGramAssistant(draft_tokens=size, memory=copy.deepcopy(memory))
    zoo.assert_same(model.generate(**options, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert (assistant.stats.mode, assistant.stats.backend) == ("tree", "eager") and assistant.stats.passes < 30

for assistant in (anpd.QuantizedAssistant(memory=copy.deepcopy(memory)), anpd.LayerSkipAssistant([1], draft_tokens=3)):
    zoo.assert_same(model.generate(**options, assistant=assistant), plain)

# Only one rank has a processor of the user's, and then a hook.
assistant = anpd.NGramAssistant(memory=copy.deepcopy(memory))
zoo.assert_same(model.generate(**options, logits_processor=[lambda _, x: x] * rank, assistant=assistant), plain)
zoo.assert_speculated(assistant.stats)
if rank == 1:
    model.model.norm.register_forward_hook(lambda *_: None)
zoo.assert_same(model.generate(**options, assistant=assistant), plain)
assert "a forward hook on model.norm" in assistant.stats.reason
assert torch.equal(model.generate(**options), plain)
dist.destroy_process_group()
