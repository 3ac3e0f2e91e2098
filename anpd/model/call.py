"""The model's side of one call: the prefill, then stretches of trees, chains or plain steps."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anpd.kernels.choice import Chooser
from anpd.model import compat, probe
from anpd.model import kv_cache as store
from anpd.model import patch as twin
from anpd.model.compat import Kwargs
from anpd.model.hidden_states import Tap
from anpd.model.limits import Limits
from anpd.model.ops import Tuning
from anpd.model.replay import Replayer, Standing
from anpd.model.verifiers import ChainVerifier, PlainVerifier, State, TreeVerifier

_MARGIN = 2  # Some models count positions from 2, so theirs run out that much early.
_FAR = 1 << 40
TOO_SHORT = "the answer was too short to draft for"


@dataclass(frozen=True)
class _Verdict:
    no_tree: str | None
    no_chain: str | None
    replays: Standing = dataclasses.field(default_factory=Standing)


# For each model and kind of call.
_verdicts: weakref.WeakKeyDictionary[Any, dict[Any, _Verdict]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Stretch:
    runner: PlainVerifier
    tokens: int  # how many each row may feed before the next stretch
    slots: int  # how many a pass may occupy, counting from the stretch's start
    reason: str | None  # why it is not a tree
    compiled: bool = False
    last_token: int | None = None  # A draft may hold it, but nothing after it.


class Session:
    def __init__(self, model: Any, config: Any, kwargs: Kwargs, widest: int, tapped: bool = False) -> None:
        """With `tapped`, passes keep their last hidden states, which a compiled pass cannot."""
        self._original, self._config, self._kwargs, self._widest = model, config, kwargs, widest
        self._limits = Limits.of(model.config)
        self.chooser = Chooser(model.device, model.dtype)
        self._compiled = compat.compiled_call(model, config, kwargs)
        if self._compiled is None and model.device.type != "cpu" and twin.is_compiled(model):
            self._compiled = model  # On a CPU our kernels do better than the user's compiled pass.
        self._tap = Tap(model, Tuning(self.chooser), widest) if tapped else None
        self._compiled = None if tapped else self._compiled
        self._twin = twin.Twin(model, self._tap or Tuning(self.chooser))
        self._vocabulary = 0
        self._own_verdicts: dict[Any, _Verdict] = {}
        self._stretches = 0
        self._pad = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)

    @property
    def twin(self) -> Any:
        return self._twin.model

    @property
    def cache(self) -> Any:
        return compat.cache_in(self._kwargs)

    def may_draft(self, token: int) -> bool:
        return 0 <= token < self._vocabulary and token not in self._limits.placeholders

    def hidden_states(self, width: int) -> Tensor | None:
        """[rows, width, hidden]: what the output layer read in the last pass."""
        return self._tap.last(width) if self._tap else None

    def prefill(self, ids: Tensor, wanted: int) -> Tensor:
        """The logits of up to `wanted` last positions."""
        if self._tap:
            self._tap.open()
        kwargs = dict(self._kwargs)
        if kwargs.get("logits_to_keep") == 1 and self._config.prefill_chunk_size is None:
            kwargs["logits_to_keep"] = wanted
        before = _random_state(self._original.device)
        outputs = compat.prefill(self._original if self._compiled else self._twin.model, ids, self._config, kwargs)
        self._suspect_rng = not torch.equal(before, _random_state(self._original.device))
        self._twin.sync()
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = self._kwargs["logits_to_keep"]
        self._kwargs = compat.one_token_on(self._original, kwargs, outputs)
        self._vocabulary = min(outputs.logits.shape[-1], embedded_ids(self._original))
        return outputs.logits[:, -wanted:]

    def open(self, ids: Tensor, left: int) -> Stretch:
        """Begin the best stretch that is safe after `ids`, for at most `left` more tokens."""
        state = State(self._twin.model, ids, self._kwargs, self.chooser.native)

        def plain(reason: str, tokens: int = left) -> Stretch:
            return Stretch(PlainVerifier(state), min(tokens, left), _FAR, reason)

        self._stretches += 1
        if self._stretches == 1 and self._twin.has_hooks():  # A hook may act on single steps only.
            return plain(TOO_SHORT, 1)
        self._twin.observing = False
        mask = self._kwargs.get(state.key("attention_mask"))
        padded = isinstance(mask, Tensor) and not mask.all()
        if reason := store.why_no_rollback(self.cache, padded):
            return plain(reason)
        length = int(self.cache.get_seq_length()) if store.attention_layers(self.cache) else ids.shape[1] - 1
        room, reason = self._room(state, length)
        if room < 2 or left < 2:
            tokens = left if room < -_MARGIN else 1  # Beyond a limit that is never passed, it is plain to the end.
            return plain(reason if room < 2 else TOO_SHORT, tokens)

        windows, horizon, no_tree = self._tree_rules(state, length)
        tree = functools.partial(TreeVerifier, windows=windows)
        key = self._kind_of_call(state, length, no_tree), padded
        # What the user's code does can change from call to call, so a verdict on it is not kept.
        verdicts = self._own_verdicts if self._twin.steered else _verdicts.setdefault(self._original, {})
        if key not in verdicts:
            if room < probe.ROOM:
                return plain(reason, room)
            with twin.attributes_restored(self._original):
                verdicts[key] = _Verdict(*self._probe(state, tree, no_tree))
        no_tree, no_chain = verdicts[key].no_tree, verdicts[key].no_chain
        if no_tree is None:
            room = min(room, horizon - length)
            compiled = self._compiled if room >= left + self._widest else None
            replayer = None
            if self.chooser.native and compiled is None:
                replayer = Replayer(verdicts[key].replays, self._twin.is_watched, min(room, left))
            runner = tree(state, room=min(room, left + self._widest), compiled=compiled, replayer=replayer)
            return Stretch(runner, min(room, left), room, None, compiled is not None)
        if no_chain is None:
            # Models that count positions from the ids skip a pad token within a pass, and not one in the cache.
            return Stretch(ChainVerifier(state, min(room, left)), min(room, left), room, no_tree, last_token=self._pad)
        return plain(no_chain)

    def end(self, stretch: Stretch, tokens: int | None) -> None:
        stretch.runner.close(tokens)
        self._kwargs = stretch.runner.kwargs

    def close(self) -> None:
        if self._tap:
            self._tap.close()
        self._twin.sync()
        self._twin.close()

    def _room(self, state: State, length: int) -> tuple[int, str]:
        """How many tokens can be fed before something changes, and what does."""
        positions = self._kwargs.get(state.key("position_ids"))
        counts = {
            length,
            state.ids.shape[1] - 1,
            length if positions is None else int(positions[..., -1].max()),
        }
        if self._limits.restless_from is not None and max(counts) >= self._limits.restless_from - _MARGIN:
            return -_FAR, f"past {self._limits.restless_from} tokens the model's rope changes with every token"
        rooms = [
            (limit - _MARGIN - count, f"the model's positions end or change at {limit} tokens")
            for limit in self._limits.switches
            for count in counts
            if count <= limit
        ]
        if ties := self._limits.ties_from:  # topk breaks a tie by how many scores the pass has.
            rooms.append((ties - length, f"past {ties} tokens the model's indexer breaks ties anew in every pass"))
        layers = store.decoder_cache(self.cache).layers
        ends = [layer.max_cache_len for layer in layers if hasattr(layer, "max_cache_len") and not layer.is_sliding]
        if ends and (
            store.other_layers(self.cache) or min(ends) < length + self._config.max_length - state.ids.shape[1]
        ):
            rooms.append((min(ends) - length, f"the static cache ends at {min(ends)} tokens"))
        return min(rooms, default=(_FAR, ""))

    def _tree_rules(self, state: State, length: int) -> tuple[dict[str, int], int, str | None]:
        """The window of each layer type, the length up to which trees are safe, and why not now."""
        if others := store.other_layers(self.cache):
            return {}, 0, f"the cache's {type(others[0]).__name__} follows one sequence"
        mask = self._kwargs.get(state.key("attention_mask"))
        if isinstance(mask, Tensor) and mask.shape[-1] != length + 1:
            return {}, 0, "the attention mask and the cache differ in length"
        if not twin.is_from_a_library(self._original.prepare_inputs_for_generation):
            return {}, 0, "the model prepares the inputs of each pass in a way of its own"
        if not TreeVerifier.takes_positions(state):
            return {}, 0, "the model takes no position ids"
        if (name := compat.attention_name(self._original)) not in ("sdpa", "eager"):
            return {}, 0, f"{name} attention takes no tree mask"
        windows, windowed = dict.fromkeys(self._limits.windows, 0), set()
        layers, types = store.attention_layers(self.cache), self._limits.layer_types
        if types and max(layers, default=0) >= len(types):  # It runs some layers more than once.
            return {}, 0, "the cache has more layers than the config has layer types"
        for index, layer in layers.items():
            kind, held = self._limits.type_of(index), store.window_of(layer)
            declared = self._limits.windows[kind]
            if declared is None or (held and windows[kind] not in (0, held)) or held > declared:
                return {}, 0, f"there is no tree mask for the model's {kind} layers"
            windows[kind] = held
            # A static layer shorter than the window never fills, so it need not agree.
            if held and (held == declared or layer.is_compileable):
                windowed.add(kind)
        horizon, setting = self._limits.tree_horizon(windowed) or (_FAR, "")
        near = horizon - length < probe.ROOM
        return (
            windows,
            horizon,
            f"past {horizon} tokens the model's {setting} rules out a tree mask" if near else None,
        )

    def _kind_of_call(self, state: State, length: int, no_tree: str | None) -> tuple[Any, ...]:
        """Everything that a verdict may depend on."""
        model = self._original
        bounds = (*self._limits.switches, *self._limits.localities.values())
        return (
            hash(tuple((type(module), module.training) for module in model.modules())),
            (
                model.dtype,
                model.device,
                compat.attention_name(model),
                self.chooser.setting,
                self.chooser.native,
            ),
            (type(self.cache), *(type(layer) for layer in store.decoder_cache(self.cache).layers)),
            frozenset(name for name, value in self._kwargs.items() if value is not None),
            tuple(length >= bound for bound in bounds),
            (len(state.ids) > 1, self._suspect_rng, self._compiled is None, no_tree),
        )

    def _probe(
        self, state: State, tree: Callable[..., TreeVerifier], no_tree: str | None
    ) -> tuple[str | None, str | None]:
        # Hooks that only watch are spared the probe. Those that steer the model are part of what is proved.
        quiet = twin.Twin(self._original, Tuning(self.chooser), muted=not self._twin.steered)
        try:
            check = probe.Probe(
                dataclasses.replace(state, model=quiet.model),
                lambda token: self.may_draft(token) and token != self._pad,
                self._vocabulary,
                self._suspect_rng,
            )
            fixed = quiet.model if self._compiled else None
            no_tree = no_tree or check.why_no_tree(functools.partial(tree, room=probe.ROOM, compiled=fixed))
            return no_tree, no_tree and check.why_no_chain()
        finally:
            quiet.close()


def _random_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.cat((torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)))


def embedded_ids(model: Any) -> int:
    try:
        return int(model.get_decoder().get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return _FAR
