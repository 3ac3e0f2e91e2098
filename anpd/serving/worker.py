"""What runs in the model's process, which transformers spawns: loading, drafting, and keeping the memory."""

import contextlib
import functools
import logging
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from anpd import signals
from anpd.assistants import DraftTokens, assistant_for
from anpd.ngram.shared_file import CannotSave, SharedFile
from anpd.ngram.text import of_text
from anpd.serving.stock import ModelLoader

_SAVE_EVERY = 300  # seconds
_NO_RIVALS = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None}  # A model's config may set them.


@dataclass(frozen=True)
class Settings:
    model: str
    device: str
    dtype: str
    draft_tokens: DraftTokens
    memory: Path | None
    draft_bits: int | str | None = None


class Loader(ModelLoader):
    """Is pickled across to the model's process, and so takes anpd there."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(device=settings.device, dtype=settings.dtype, trust_remote_code=False)
        self._settings = settings

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        transformers.logging.set_verbosity_error()
        transformers.logging.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
        try:
            # A thread that has used torch keeps its OpenMP team until it ends. With a second team, however idle,
            # there are more threads than cores, and the generating thread's team sleeps between kernels.
            with ThreadPoolExecutor(1) as brief:
                model, processor = brief.submit(super().load_model_and_processor, model_id, on_progress).result()
            model.generate = _Drafting(model.generate, processor, self._settings)
        except Exception:
            logging.disable()  # The command reports the cause, without transformers' traceback.
            raise
        # A terminal or a service manager signals every process at once, and this one must live until it has saved.
        for number in signals.POLITE:
            signal.signal(number, signal.SIG_IGN)
        return model, processor


class _Drafting:
    """Stands in for `model.generate`. Each request gets a new assistant, so only the memory outlives it."""

    def __init__(self, generate: Any, tokenizer: Any, settings: Settings) -> None:
        self._generate = generate
        self._assistant = functools.partial(assistant_for, settings.draft_bits, draft_tokens=settings.draft_tokens)
        self._file = None if settings.memory is None else SharedFile(settings.memory, tokenizer)
        if self._file is not None:
            threading.Thread(target=self._keep_saving, daemon=True).start()

    def __call__(self, prediction: list[int] | None = None, **options: Any) -> Any:
        # The guesses that a memory keeps are keyed by drafted tokens, and so would give a prediction away.
        memory = self._file.memory if self._file is not None and prediction is None else None
        assistant = self._assistant(prediction=prediction, memory=memory)
        try:
            return self._generate(**options | _NO_RIVALS, assistant=assistant)
        finally:
            if assistant.stats.passes:
                _log(assistant.stats)

    def warm_up(self, ids: torch.Tensor) -> None:
        assistant = self._assistant()
        options = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None, "stop_strings": None}
        self._generate(ids, attention_mask=torch.ones_like(ids), **options | _NO_RIVALS, assistant=assistant)

    def save(self) -> str | None:
        """What went wrong, if anything."""
        try:
            if self._file is not None:
                self._file.save()
        except CannotSave as error:
            return str(error)
        return None

    def _keep_saving(self) -> None:
        while True:
            time.sleep(_SAVE_EVERY)
            if failure := self.save():
                _log(failure)


def _log(message: object) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed.
        print(f"anpd: {message}", file=sys.stderr, flush=True)


# The server sends these two to the thread that generates.


def warm_up(model: Any, processor: Any) -> None:
    """Compile, pack any low-bit copy and prove drafts safe now, and not while the first client waits."""
    ids = of_text(processor)("one two three one two three one", return_tensors="pt")["input_ids"]
    model.generate.warm_up(ids.to(model.device))


def save_memory(model: Any, processor: Any) -> str | None:
    return model.generate.save()
