"""OpenAI's penalties, biases and log-probabilities, as logits processors for one row."""

import torch
from torch import Tensor

from anpd.serving.job import Job, Scored

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity, so OpenAI uses this number.


class Penalties:
    """Adds `logit_bias` to the scores, and penalises the tokens that the answer (but not the prompt) has used."""

    def __init__(self, job: Job) -> None:
        self._job, self._used = job, set[int]()
        self._offsets: Tensor | None = None  # [vocabulary]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        job = self._job
        if self._offsets is None:
            self._offsets = scores.new_zeros(scores.shape[-1])
            self._offsets[list(job.biases)] = scores.new_tensor(list(job.biases.values()))
        else:
            token = int(input_ids[0, -1])
            self._offsets[token] -= job.frequency_penalty + job.presence_penalty * (token not in self._used)
            self._used.add(token)
        return scores + self._offsets


def require_a_token(input_ids: Tensor, scores: Tensor) -> Tensor:
    """Stop if every token is ruled out. On a GPU, sampling from no tokens would break every later request."""
    if scores.max() == -torch.inf:
        raise ValueError(
            "The answer cannot go on, as no_repeat_ngram_size or min_new_tokens in generation_config rules out every "
            "token that could come next. Leave that setting out."
        )
    return scores


class Logprobs:
    """Leaves the scores unchanged. It keeps their log-probabilities, so that `of` can look up the chosen token."""

    def __init__(self, top: int) -> None:
        self._top, self._latest = top, torch.empty(0)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._latest = scores[0].log_softmax(-1).nan_to_num(_IMPOSSIBLE).clamp(min=_IMPOSSIBLE)
        return scores

    def of(self, token: int) -> Scored:
        values, ids = self._latest.topk(min(self._top, len(self._latest)))
        return Scored(token, float(self._latest[token]), list(zip(ids.tolist(), values.tolist())))
