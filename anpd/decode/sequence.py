"""One row of the batch: its context, and its drafter."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anpd.decode.accept import Proposal
from anpd.decode.costly import CostlyDrafter
from anpd.decode.forced import is_forcing, steer
from anpd.decode.request import Request
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Guesses
from anpd.decode.spelling import Spelling
from anpd.draft import Context, DraftTree, Verified
from anpd.model.prefill.prompt import FEATURES

Ids = NDArray[np.int64]
_NONE = np.zeros(0, np.int64)


def contexts(request: Request, ids: Tensor, config: Any, kwargs: dict[str, Any]) -> list[Context]:
    encoder_decoder = request.model.config.is_encoder_decoder
    prompts = _unpadded(ids, kwargs.get("decoder_attention_mask" if encoder_decoder else "attention_mask"))
    copies = config.num_return_sequences or 1
    source, sources = request.source, [_NONE] * len(ids)
    is_text = isinstance(source, Tensor) and source.dim() == 2 and not source.is_floating_point()
    if encoder_decoder and is_text and len(source) * copies == len(ids):
        sources = _unpadded(source.repeat_interleave(copies, dim=0), kwargs.get("attention_mask"))
    has_features = encoder_decoder and isinstance(source, Tensor) and source.is_floating_point()
    temperature = float(config.temperature or 1) if config.do_sample else 0.0
    shared = {"model": request.model, "tokenizer": request.tokenizer, "generation_config": config}
    first, rows = (request.scheduled.row, request.scheduled.rows) if request.scheduled else (0, len(ids) // copies)
    shared |= {"temperature": temperature, "rows": rows, "may_draw": request.scheduled is None}
    features = source.repeat_interleave(copies, dim=0).split(1) if has_features else [None] * len(ids)
    encoded = kwargs["encoder_outputs"][0] if kwargs.get("encoder_outputs") is not None else None
    outputs = encoded.split(1) if isinstance(encoded, Tensor) and len(encoded) == len(ids) else [None] * len(ids)
    made, siblings = [], dict[Hashable, dict[Any, Any]]()
    is_all_text = not has_features and all(kwargs.get(name) is None for name in ("inputs_embeds", FEATURES))
    for row, (prompt, text, heard, output) in enumerate(zip(prompts, sources, features, outputs)):
        key = (prompt.tobytes(), text.tobytes()) if is_all_text else row // copies
        alike = request.scheduled.siblings if request.scheduled else siblings.setdefault(key, {})
        own: dict[str, Any] = {"prompt": prompt, "source": text, "features": heard, "encoder_output": output}
        made.append(Context(**own, **shared, row=first + row // copies, siblings=alike))
    return made


def _unpadded(ids: Tensor, mask: Tensor | None) -> list[Ids]:
    rows = ids.cpu().numpy().astype(np.int64)
    if mask is None or mask.dim() != 2 or len(mask) != len(ids) or not 0 < ids.shape[1] <= mask.shape[1]:
        return list(rows)
    return [row[real] for row, real in zip(rows, mask[:, -ids.shape[1] :].bool().cpu().numpy())]


class Sequence:
    """One row's drafter, and the checks that it follows the protocol."""

    def __init__(self, request: Request, context: Context) -> None:
        self.context = context
        self._drafter = drafter = request.make_drafter()
        if missing := [name for name in ("start", "observe", "draft") if not hasattr(drafter, name)]:
            raise TypeError(f"{type(drafter).__name__} is not a drafter: it needs a method `{missing[0]}`.")
        self.top_guesses = int(getattr(drafter, "top_guesses", 0))
        self.wants_hidden_state = bool(getattr(drafter, "wants_hidden_state", False))
        self._costly = drafter if isinstance(drafter, CostlyDrafter) else None
        self._resting = False  # whether the costly drafter sits this pass out
        self._answer: list[int] = []  # the tokens that it has observed
        self._spelling: Spelling | None = None  # This is made if the call has a grammar.
        self.root = -1  # the last token
        self.observed = 0  # how many new tokens the drafter has seen
        drafter.start(context)

    def observe_prompt(self, token: int, guesses: Guesses) -> None:
        """Show the drafter the prefill. `guesses` covers the prompt's last positions, and `token` follows them."""
        tail = self.context.prompt[-len(guesses.ids) :].tolist() or [-1]
        tree, path = DraftTree.chain(tail[0], tail[1:], 1), list(range(len(tail)))
        hidden = None if guesses.hidden is None else guesses.hidden[-1:].expand(len(tail), -1)
        guesses = Guesses(guesses.ids[-len(tail) :], guesses.chances[-len(tail) :], hidden)
        self.observe([token], tree, path, guesses, None, True)

    def observe(
        self,
        tokens: list[int],
        tree: DraftTree,
        path: list[int],
        guesses: Guesses,
        logits: Tensor | None,
        branching: bool,
    ) -> None:
        self.root, self.observed, self._resting = tokens[-1], self.observed + len(tokens), False
        self._answer += tokens
        if self._spelling:  # It needs the logits, as the best tokens that a grammar allows are seldom the top guesses.
            self._spelling.observe(self._answer, tree, logits)
        result = Verified(
            tokens=np.array(tokens, np.int64),
            tree=tree,
            path=path,
            top_ids=guesses.ids[:, : self.top_guesses],
            top_chances=guesses.chances[:, : self.top_guesses],
            branching=branching,
            hidden_state=None if guesses.hidden is None else guesses.hidden[path[-1]].clone(),
        )
        self._drafter.observe(result)

    @property
    def costly(self) -> CostlyDrafter | None:
        return None if self._resting else self._costly

    @property
    def proposals(self) -> list[Proposal]:
        return self.costly.proposals if self.costly else []

    def proposal_after(self, tokens: list[int]) -> Proposal | None:
        """The proposal that follows `tokens` in the drafter's sampled chain, or None if the chain begins otherwise."""
        drawn = self.proposals[: len(tokens) + 1]
        return drawn[-1] if drawn and [token for token, _ in drawn[:-1]] == tokens else None

    def close(self) -> None:
        if self._costly:
            self._costly.close()

    def finish(self, emitted: int) -> None:
        """Tell the drafter that the call ended well. Tokens that a row foresaw past its end are taken back first."""
        if self.observed > emitted and (retract := getattr(self._drafter, "retract", None)):
            retract(self.observed - emitted)
        if finish := getattr(self._drafter, "finish", None):
            finish()

    def draft(self, budget: int) -> DraftTree:
        if budget < 1:
            return DraftTree.chain(self.root)
        tree = self._drafter.draft(budget)
        name = type(self._drafter).__name__
        if not isinstance(tree, DraftTree):
            raise TypeError(f"{name}.draft returned {type(tree).__name__}. Return a DraftTree; see DraftTree.chain.")
        if tree.tokens[0] != self.root:
            raise ValueError(
                f"{name} drafted from token {tree.tokens[0]}, but the text ends in {self.root}. "
                "Root each draft at the last token that `observe` was given."
            )
        return tree

    def steer(self, tree: DraftTree, sampler: Sampler, row: int, budget: int, depth: int, branching: bool) -> DraftTree:
        """The draft without the tokens that the call's grammar forbids, and with the text that it forces."""
        if self.costly and self.costly.samples and not self.costly.depth:
            # A sampled chain ignores the grammar and may not be cut, so it would crowd out the forced text. Either all
            # rows' drafters rest or none, so that one row's chain never sets the width to which another's tree is cut.
            self._resting = all(is_forcing(sampler.grammar, other) for other, live in enumerate(sampler.live) if live)
        if self.proposals and not branching:
            return tree
        ahead = self._answer[len(self._answer) - (self.observed - len(sampler.columns)) :]
        self._spelling = self._spelling or Spelling()
        return steer(tree, sampler.grammar, self._spelling, row, ahead, len(self.proposals), budget, depth, branching)
