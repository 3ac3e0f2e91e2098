"""`anpd train-heads`: train Medusa heads on a frozen model, from files or from the model's own answers."""

import itertools
import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anpd.assistants import Assistant
from anpd.cli import documents, folders, self_talk
from anpd.cli.files import check_writable
from anpd.cli.terminal import Progress, say
from anpd.draft import Context, DraftTree, Verified
from anpd.errors import UserError
from anpd.frontend import models
from anpd.medusa import checkpoint, training
from anpd.model.packed import PackedTensor

_ROWS, _ANSWER_TOKENS, _PASSAGE = 32, 128, 512

Passage = tuple[Tensor, Tensor]  # token ids, and the hidden state that the output layer read at each position


def train_heads(args: Namespace) -> None:
    files = folders.files_in(args.files)
    _check_folder(args.output)
    source = models.source_of(args.model, args.bits, args.gguf_file)
    loaded = models.load(source, args.dtype, args.device, on_cpu="float32")
    projection: Any = getattr(loaded.model.get_output_embeddings(), "weight", None)
    if loaded.model.config.is_encoder_decoder or type(projection) not in (torch.nn.Parameter, PackedTensor):
        raise UserError(f"{args.model} is not a decoder with a plain output layer. Use NGramAssistant for it.")
    torch.manual_seed(args.seed)
    passages = _from_files(loaded, files, args.seed) if args.files else _from_model(loaded, args.tokens)
    hidden, targets = _examples(passages, args.tokens, args.heads)

    if len(hidden) < args.tokens // 10:
        say(
            f"The files hold only {len(hidden):,} tokens. Heads need tens of thousands to guess well.",
            "yellow",
            stderr=True,
        )
    projection = projection.dequantize() if isinstance(projection, PackedTensor) else projection.detach()
    heads = training.untrained(args.heads, projection, args.model)
    losses = []
    with Progress("training steps", training.steps_for(len(hidden))) as progress:
        for loss in training.train(heads, hidden, targets, projection):
            losses.append(loss)
            progress.advance(1)
    checkpoint.save(heads, args.output)
    say(f"Trained {len(heads)} heads on {len(hidden):,} tokens; the loss went from {losses[0]:.1f} to {loss:.1f}.")
    say(f"Use them with assistant=MedusaAssistant({str(args.output)!r}).")


def _check_folder(folder: Path) -> None:
    """Check the output folder before the long work. The heads' config.json must not replace a model's config.json."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the heads.")
    config = folder / checkpoint.CONFIG
    if config.exists() and (not (folder / checkpoint.WEIGHTS).exists() or b"model_type" in config.read_bytes()):
        raise UserError(f"{config} would be overwritten, and is not from `train-heads`. Name another folder.")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    check_writable(nearest / checkpoint.WEIGHTS)


class _Recorder:
    """A drafter that guesses nothing. It records each token, and the hidden state from which the model chose it."""

    wants_hidden_state = True

    def start(self, context: Context) -> None:
        self.ids = [0]  # The 0 is a placeholder for the prompt's last token.
        self.states: list[Tensor] = []

    def observe(self, result: Verified) -> None:
        if result.hidden_state is not None:
            self.ids += result.tokens.tolist()
            self.states.append(result.hidden_state.cpu())

    def draft(self, budget: int) -> DraftTree:
        return DraftTree.chain(self.ids[-1])


def _from_model(loaded: models.Loaded, tokens: int) -> Iterator[Passage]:
    recorders: list[_Recorder] = []

    def new_recorder() -> _Recorder:
        recorders.append(_Recorder())
        return recorders[-1]

    assistant = Assistant(new_recorder, draft_tokens=0)
    for call in self_talk.requests(loaded, min(_ROWS, 1 + tokens // _ANSWER_TOKENS), _ANSWER_TOKENS):
        # A row that ended early would take as long as the others and give no data, so none may end.
        loaded.model.generate(**call, min_new_tokens=_ANSWER_TOKENS, assistant=assistant)
        useful = [recorder for recorder in recorders if len(recorder.states) > 1]
        if not useful:
            raise UserError(f"The model's hidden states cannot be read ({assistant.stats.reason}). Train on files.")
        yield from ((torch.tensor(recorder.ids), torch.stack(recorder.states)) for recorder in useful)
        recorders.clear()


def _from_files(loaded: models.Loaded, files: list[Path], seed: int) -> Iterator[Passage]:
    model, length = loaded.model, min(_PASSAGE, loaded.positions or _PASSAGE)
    seen: list[Tensor] = []
    random.Random(seed).shuffle(files)  # The files may hold more text than is needed, so take a random sample of them.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        for text in itertools.chain.from_iterable(documents.read_all(files, loaded.tokenizer)):
            for ids in loaded.encode([text], templated=False)["input_ids"][0].split(length):
                if len(ids) > 2:
                    with torch.no_grad():
                        model(input_ids=ids[None], use_cache=False)
                    yield ids.cpu(), seen.pop().reshape(len(ids), -1).cpu()


def _examples(passages: Iterator[Passage], tokens: int, heads: int) -> tuple[Tensor, Tensor]:
    """Collect up to `tokens` hidden states, and the tokens that the heads should guess from each."""
    hidden, targets = [], []
    with Progress("tokens", tokens) as progress:
        for ids, states in passages:
            useful = min(len(ids) - 2, tokens - progress.done)
            hidden.append(states[:useful])
            targets.append(training.targets_of(ids, heads)[:useful])
            progress.advance(useful)
            if progress.done >= tokens:
                break
    if not hidden:
        raise UserError("There was no text to train on. Give text, code or JSON Lines files, or none at all.")
    return torch.cat(hidden), torch.cat(targets)
