"""The method "anpd" for vLLM 0.35's model runner, which keeps tokens on the device and takes full-length drafts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from anpd.engines.vllm import chains_for


class Speculator(BaseSpeculator):
    """Keeps a copy of each request's tokens on the host, in the row of the request's slot, and drafts from the copy."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        # vLLM always verifies a full-length draft here, so ending a draft early would save nothing.
        self._chains = chains_for(vllm_config, least_chance=0)
        self._states, self._device = req_states, device
        self._width = vllm_config.speculative_config.num_speculative_tokens
        self._tokens = np.zeros(req_states.all_token_ids.gpu.shape, np.int32)
        self._copied = np.zeros(len(self._tokens), np.int64)
        self._last_offsets = torch.arange(-1 - self._width, 0, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Nothing here runs in a graph."""

    def capture(self) -> None:
        """Nothing here runs in a graph."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._copied[req_index] = 0
        self._chains.recheck(req_index)

    def propose(
        self, input_batch: Any, attn_metadata: Any, slot_mappings: Any, last_hidden_states: Any,
        aux_hidden_states: Any, num_sampled: Tensor, *args: Any, dummy_run: bool = False, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        """Return the drafts as [requests, num_speculative_tokens]. A short chain is padded with its root token."""
        requests = input_batch.num_reqs
        if dummy_run or not requests:
            return torch.zeros(requests, self._width, dtype=torch.int64, device=self._device)
        slots = input_batch.idx_mapping_np[:requests]
        sampled = self._copy_new_tokens(slots, input_batch.idx_mapping[:requests].long(), num_sampled[:requests])
        lengths = np.zeros_like(self._copied)
        lengths[slots] = self._copied[slots] * sampled
        chains = self._chains.draft(self._tokens, lengths)
        drafts = self._tokens[slots, np.maximum(lengths[slots] - 1, 0), None].repeat(self._width, 1)
        for row, slot in enumerate(slots.tolist()):
            drafts[row, : len(chains[slot])] = chains[slot]
        return torch.from_numpy(drafts).to(self._device, torch.int64)

    def _copy_new_tokens(self, slots: np.ndarray, device_slots: Tensor, num_sampled: Tensor) -> np.ndarray:
        """Copy each request's new tokens to the host, and return which rows sampled a token.

        One transfer fetches the last few tokens of every request. A request that has more new tokens than that, such as
        one that has just arrived, needs a transfer of its own.
        """
        tokens, totals = self._states.all_token_ids.gpu, self._states.total_len.gpu[device_slots, None]
        totals = totals.clamp(max=tokens.shape[1])
        positions = (totals + self._last_offsets).clamp(min=0)
        parts = totals, num_sampled[:, None].to(totals.dtype), tokens[device_slots[:, None], positions]
        fetched = torch.cat(parts, dim=1).cpu().numpy()
        lengths, ends = fetched[:, 0], fetched[:, 2:]
        for row in np.flatnonzero(lengths - self._copied[slots] > ends.shape[1]):
            missing = slots[row], slice(self._copied[slots[row]], lengths[row])
            self._tokens[missing] = tokens[missing].cpu().numpy()
        self._tokens[slots[:, None], np.maximum(lengths[:, None] + np.arange(-ends.shape[1], 0), 0)] = ends
        self._copied[slots] = lengths
        return fetched[:, 1] > 0
