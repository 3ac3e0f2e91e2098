"""Prove that a model can go on from a cached prefix, by comparing that with the user's model on the whole prompt.

It cannot if, for example, a prompt's tokens see later ones, or if it ignores a recurrent state in a pass of several
tokens. In a batch, padding must also leave the other tokens' keys, values and states as they are.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from anpd import errors
from anpd.model.prefill.prompt import FEATURES, MASK, POSITIONS, Prompt
from anpd.model.prefill.prompt_cache import Entries, PromptCache
from anpd.model.prefill.reader import Pace, Reader, read_all
from anpd.model.verify import logits, probe
from anpd.model.verify.setup import Setup
from anpd.model.verify.verifier import State

# The sample has `_LENGTH` columns, of which the first `_CACHED` are read beforehand. A second row has `_PAD` columns of
# padding, and shares `_SHARED` tokens with the first.
_LENGTH, _CACHED, _PAD, _SHARED, _COMPARED = 12, 7, 3, 5, 3


class Verdict(NamedTuple):
    why_not: str | None
    is_exact: bool = False  # whether the parts gave the bits that our own pass over the whole prompt does


def judge(setup: Setup, state: State, prompt: Prompt) -> Verdict:
    """`prompt` shows which inputs the call has. Its cache is still empty, and stays so."""
    try:
        return _compare(setup, state, prompt)
    except probe.RandomModel:
        return Verdict(probe.DRAWS_NUMBERS)
    except Exception as error:
        errors.raise_if_out_of_memory(error)
        return Verdict(f"the model fails on a prompt in parts ({errors.summary(error)})")


def _compare(setup: Setup, state: State, prompt: Prompt) -> Verdict:
    for tokens in setup.sample_tokens():
        sample = _sample(prompt, tokens, _LENGTH, [0, _PAD] if prompt.is_batch else [0])
        users = _Try(setup, state, sample).users
        if not logits.are_nan(wanted := users()).any():
            break
    else:
        return Verdict("the model's logits are NaN")
    entries = Entries(PromptCache(math.inf), setup.original, None, None)
    _Try(setup, state, _sample(prompt, tokens, _CACHED, [0])).ours(entries)
    found = _Try(setup, state, sample).ours(entries)
    if found.shape != wanted.shape or not probe.is_rounding(found, wanted, probe.precision(setup.original), users):
        padding = ", or with other padding" if prompt.is_batch else ""
        return Verdict(f"the model gives other logits for a prompt in parts{padding}")
    return Verdict(None, not setup.kernels.why_none and torch.equal(found, _Try(setup, state, sample).ours(None)))


class _Try(NamedTuple):
    """Each method gives the logits of the sample's last columns, and leaves no trace."""

    setup: Setup
    state: State
    sample: Prompt

    def users(self) -> Tensor:
        patched, cache = self.setup.patched, copy.deepcopy(self.state.cache)
        with patched.trial(), patched.users_model() as model, probe.NoRandomness():
            inputs = self.sample.inputs(model, cache, 0, self.sample.length, _COMPARED)
            return model(**inputs, return_dict=True).logits[:, -_COMPARED:].float()

    def ours(self, entries: Entries | None) -> Tensor:
        forward = self.setup.lowered(self.state)
        reader = Reader(self.setup.model, lambda _: forward, entries, Pace(_LENGTH, _LENGTH, 0))
        with self.setup.patched.trial():
            return read_all(reader.read(self.sample, copy.deepcopy(self.state.cache), _COMPARED))[1].float()


def _sample(prompt: Prompt, tokens: list[int], length: int, pads: list[int]) -> Prompt:
    """Rows of `length` columns with these amounts of padding, and with the inputs that the prompt's last token has."""
    rows = [tokens[-1:] * pad + tokens[:_SHARED] + tokens[_SHARED + 2 * pad :] for pad in pads]
    ids = prompt.ids.new_tensor([row[:length] for row in rows])
    positions = torch.arange(length, device=ids.device) - ids.new_tensor(pads)[:, None]
    inputs = {name: x[..., -1:, -1:].expand(*x.shape[:-2], *ids.shape) for name, x in prompt.per_token.items()}
    if any(pads) or MASK in inputs:
        inputs[MASK] = (positions >= 0).long()
    if POSITIONS in inputs:
        inputs[POSITIONS] = positions.clamp_min(0).expand_as(inputs[POSITIONS])
    text_only = {name: x for name, x in prompt.kwargs.items() if name != FEATURES}
    return Prompt(ids, text_only | {name: x.contiguous() for name, x in inputs.items()})
