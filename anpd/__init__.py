"""Faster `generate` for Hugging Face models: pass `assistant=NGramAssistant()`, and get the same output."""

from anpd import assistants as _assistants
from anpd import hook as _hook
from anpd.assistants import Assistant, NGramAssistant, QuantizedAssistant
from anpd.decode.stats import Stats
from anpd.draft import Context, Drafter, DraftTree, Verified
from anpd.drafters.candidates import NGramCandidateGenerator
from anpd.enabled import disable, enable
from anpd.loading.load import load_model, load_tokenizer
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.model_assistants import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant
from anpd.ngram.memory import Memory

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

# Python looks `model.generate` up before it builds the arguments, so a constructor would be too late.
_hook.install(_assistants.request_for)
