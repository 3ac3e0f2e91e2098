"""Faster `generate` for Hugging Face models: pass `assistant=NGramAssistant()`, and get the same output.

Importing this package imports neither torch nor transformers, so that the command line answers at once.
"""

import importlib as _importlib
import typing as _typing

import wrapt as _wrapt

__version__ = "0.1.0"
__all__ = [
    "Assistant",
    "Context",
    "DraftModelAssistant",
    "DraftTree",
    "Drafter",
    "LayerSkipAssistant",
    "MedusaAssistant",
    "Memory",
    "NGramAssistant",
    "NGramCandidateGenerator",
    "PromptCache",
    "QuantizedAssistant",
    "Stats",
    "Verified",
    "disable",
    "enable",
    "load_model",
    "load_tokenizer",
]
# The first use of any public name imports these modules.
_HOMES = (
    "assistants", "decode.stats", "draft", "drafters.candidates", "enabled", "loading.load",
    "model.prefill.prompt_cache", "model_assistants", "ngram.memory",
)  # fmt: skip

if _typing.TYPE_CHECKING:
    from anpd.assistants import Assistant, NGramAssistant, QuantizedAssistant
    from anpd.decode.stats import Stats
    from anpd.draft import Context, Drafter, DraftTree, Verified
    from anpd.drafters.candidates import NGramCandidateGenerator
    from anpd.enabled import disable, enable
    from anpd.loading.load import load_model, load_tokenizer
    from anpd.model.prefill.prompt_cache import PromptCache
    from anpd.model_assistants import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant
    from anpd.ngram.memory import Memory
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'anpd' has no attribute {name!r}")
        for home in _HOMES:
            module = _importlib.import_module(f"anpd.{home}")
            globals().update({public: getattr(module, public) for public in __all__ if hasattr(module, public)})
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _request_for(assistant: object) -> _typing.Any:
    from anpd.assistants import request_for

    return request_for(assistant)


# Python looks `model.generate` up before it builds the arguments, so an assistant's constructor would be too late.
# wrapt calls each of these functions as soon as its module has been imported, or at once if it already has been.
@_wrapt.when_imported("transformers.generation.utils")
def _teach_generate(module: _typing.Any) -> None:
    _importlib.import_module(module.__name__)  # This waits if another thread is still importing the module.
    _importlib.import_module("anpd.hook").install(module.GenerationMixin, _request_for)


@_wrapt.when_imported("transformers.models.whisper.generation_whisper")
def _teach_whisper(module: _typing.Any) -> None:
    _importlib.import_module(module.__name__)
    _importlib.import_module("anpd.hook").install_whisper(module.WhisperGenerationMixin, _request_for)
