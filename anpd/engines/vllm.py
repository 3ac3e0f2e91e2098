"""anpd's drafter in vLLM: `Proposer` for 0.22 to 0.33, and the method "anpd" from 0.35."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from anpd.ngram.chain import Chains
from anpd.ngram.memory import Memory

__all__ = ["Proposer"]

_LEAST_CHANCE = 0.1
_EXAMPLE = '{"anpd": {"memory": "work.memory", "least_chance": 0.1}}'


class Proposer:
    """Use it as `speculative_config={"method": "custom_class", "model": "anpd.engines.vllm.Proposer", ...}`."""

    def __init__(self, vllm_config: Any) -> None:
        if getattr(vllm_config.model_config, "enable_prompt_embeds", False):
            raise ValueError(
                "anpd cannot draft with enable_prompt_embeds: in a row with such a prompt, vLLM leaves an earlier "
                "request's tokens, and does not say which rows those are. Turn off anpd or enable_prompt_embeds."
            )
        self._chains = chains_for(vllm_config, _LEAST_CHANCE)

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        """Draft a chain for each row. A row that sampled no token, as in an unfinished prefill, gets an empty chain."""
        sampled = np.fromiter(map(bool, sampled_token_ids), bool, len(sampled_token_ids))
        return self._chains.draft(token_ids_cpu, num_tokens_no_spec[: len(sampled)] * sampled)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. vLLM passes the main model here, but n-grams do not need it."""


def chains_for(config: Any, least_chance: float) -> Chains:
    """Build the drafter from vLLM's config. Its `additional_config` may name a memory, or override `least_chance`."""
    model, draft_tokens = config.model_config, config.speculative_config.num_speculative_tokens
    if not isinstance(draft_tokens, int) or draft_tokens < 1:
        raise ValueError(f"num_speculative_tokens is {draft_tokens!r}. Give 1 or more, such as 5.")
    additional = getattr(config, "additional_config", None)
    options = additional.get("anpd", {}) if isinstance(additional, dict) else {}
    if not isinstance(options, dict) or not set(options) <= {"memory", "least_chance"}:
        raise ValueError(f"additional_config has {options!r} for anpd. Write it like {_EXAMPLE}; both are optional.")
    least_chance = options.get("least_chance", least_chance)
    memory = None if options.get("memory") is None else _load(options["memory"], model)
    rows = config.scheduler_config.max_num_seqs
    return Chains(rows, model.max_model_len, draft_tokens, least_chance, model.get_vocab_size(), memory)


def _load(path: Any, model: Any) -> Memory:
    if not isinstance(path, str) or not os.path.isfile(path):
        raise ValueError(f"anpd's memory is {path!r}, which is not a file. Give the path of one from `anpd learn`.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.tokenizer, revision=model.tokenizer_revision, trust_remote_code=model.trust_remote_code
        )
    # The tokenizer may be in a format that only vLLM reads. The memory's vocabulary then goes unchecked, which is safe:
    # a wrong memory only costs speed.
    except (OSError, ValueError):
        tokenizer = None
    return Memory.load(path, tokenizer=tokenizer)
