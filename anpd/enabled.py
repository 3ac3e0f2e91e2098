"""Switch drafts on for every later `generate` of a model."""

import gc
from typing import Any, TypeVar, overload

import torch
from transformers import GenerationMixin

from anpd import hook
from anpd.assistants import Assistant, NGramAssistant, PromptCacheSetting, request_for
from anpd.warn import warn_once

_Given = TypeVar("_Given", bound=Assistant)


@overload
def enable(model: Any, assistant: None = None, *, prompt_cache: PromptCacheSetting = None) -> NGramAssistant: ...
@overload
def enable(model: Any, assistant: _Given, *, prompt_cache: PromptCacheSetting = None) -> _Given: ...
def enable(model: Any, assistant: Assistant | None = None, *, prompt_cache: PromptCacheSetting = None) -> Assistant:
    """Make `assistant` the default of this model's `generate`, whoever calls it, and return it.

    `model` may be wrapped by peft or `torch.compile`, or be a pipeline. Its copies are not enabled.
    `prompt_cache`, if given, is set on the assistant.
    """
    generators = _generators(model, "enable")
    assistant = NGramAssistant() if assistant is None else assistant
    request_for(assistant)  # A wrong assistant fails here, and not in someone else's call.
    hook.check_version()
    if prompt_cache is not None:
        assistant.prompt_cache = prompt_cache
    if _holds(assistant, generators):  # The table of enabled models keeps its assistants alive.
        warn_once("this assistant refers to its own model, which is not freed before anpd.disable(model)")
    hook.ENABLED.update(dict.fromkeys(generators, assistant))
    return assistant


def disable(model: Any) -> None:
    """Undo `enable`. A model that is not enabled stays as it is."""
    for generator in _generators(model, "disable"):
        hook.ENABLED.pop(generator, None)


def _generators(model: Any, action: str) -> list[Any]:
    """Wrappers and some multimodal models hand `generate` on to a module within them."""
    root = model if isinstance(model, torch.nn.Module) else getattr(model, "model", None)
    modules = root.modules() if isinstance(root, torch.nn.Module) else ()
    if found := [module for module in modules if isinstance(module, GenerationMixin)]:
        return found
    raise TypeError(
        f"anpd.{action} needs a transformers model that can generate, not a {type(model).__name__}. "
        "Pass a loaded one, such as AutoModelForCausalLM.from_pretrained(name), or its pipeline."
    )


def _holds(assistant: Assistant, models: list[Any]) -> bool:
    """Whether a model is the assistant's own draft model, or is bound into its function for making drafters."""
    parts = [getattr(assistant._make_drafter, name, None) or () for name in ("__closure__", "args", "keywords")]
    held = [*vars(assistant).values(), *gc.get_referents(*parts[0], *parts[1:])]
    return any(value is model for value in held for model in models)
