"""Where a model comes from, and its config, tokenizer and weights, whichever way they are stored."""

import os
from typing import Any

import torch
import transformers

from anpd.defaults import BITS
from anpd.errors import LoadError
from anpd.kernels import selection
from anpd.loading import quantizer
from anpd.loading.gguf import configs, locate, tokenizers, weights
from anpd.loading.gguf.file import File
from anpd.locks import cached_property
from anpd.model.packed import ONLY_CPU

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}


class Source:
    """The arguments are those of `anpd.load_model`. Nothing is read or downloaded before it is needed."""

    def __init__(
        self, name: Any, bits: Any = None, gguf_file: str | None = None, options: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"The source is a {type(name).__name__}. Give a path, or a name on the Hugging Face Hub.")
        if bits is not None and (isinstance(bits, float) or bits not in BITS):
            raise LoadError(f"bits is {bits!r}. Give 4, 6 or 8, or None to load the weights as they are.")
        self.name, self.bits, self._gguf_file = os.path.expanduser(name), bits and int(bits), gguf_file
        self._options = dict(options or {})
        for option in ("device", "device_map"):
            _check_cpu(option, self._options.pop(option, None))
        if "quantization_config" in self._options:
            raise LoadError("load_model takes no quantization_config. Give bits=, or use from_pretrained.")
        self._hub = {option: self._options[option] for option in _HUB_OPTIONS if option in self._options}

    @property
    def is_gguf(self) -> bool:
        return locate.is_gguf(self.name, self._gguf_file)

    @property
    def needs_cpu(self) -> bool:
        return bool(self.bits) or self.is_gguf

    @cached_property
    def file(self) -> File:
        file = File(locate.parts(self.name, self._gguf_file, self._hub))
        configs.check_architecture(file)
        return file

    @cached_property
    def config(self) -> Any:
        if self.is_gguf:
            return configs.of(self.file)
        trust = self._options.get("trust_remote_code", False)
        return self._fetch(transformers.AutoConfig, **self._hub, trust_remote_code=trust)

    @property
    def auto_class(self) -> Any:
        """A model that also takes images may have no text-only class. It is then loaded whole."""
        config = type(self.config)
        if self.config.is_encoder_decoder:
            hears = config in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
            return transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
        takes_images = config in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        text_only = not takes_images or config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText

    def packed_size(self, dtype: torch.dtype | None) -> int | None:
        """The bytes that a quantised GGUF file takes once it is loaded, or None for any other source."""
        is_packed = self.is_gguf and weights.is_quantised(self.file)
        return weights.size_of(self.file, dtype or torch.bfloat16) if is_packed else None

    def tokenizer(self) -> Any:
        options = {name: value for name, value in self._options.items() if name not in self._hub}
        if self.is_gguf:
            return tokenizers.of(self.file, **options)
        return self._fetch(transformers.AutoTokenizer, **{"trust_remote_code": False} | self._options)

    def model(self, dtype: Any = None, **options: Any) -> Any:
        """The model, which is not enabled. `options` are added to those for `from_pretrained`."""
        options = self._options | options
        dtype = _checked(options.pop("torch_dtype", dtype))
        if self.bits and (cause := selection.why_unusable("rounding", torch.float32)):
            raise LoadError(f"Weights cannot be rounded, as {cause}.")
        if self.is_gguf:
            options = {name: value for name, value in options.items() if name not in self._hub}
            return weights.load(self.file, self.config, self.bits, dtype, options)
        if self.bits:
            if is_quantised(self.config):
                raise LoadError(f"{self.name} is quantised already. Leave out the bits, or round the original model.")
            options["quantization_config"] = quantizer.PackedConfig(self.bits)
        return self._fetch(self.auto_class, dtype=dtype or "auto", **{"trust_remote_code": False} | options)

    def _fetch(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.name, **options)
        except (OSError, ValueError):
            locate.raise_if_misnamed(self.name, self._hub)
            raise


def is_quantised(config: Any) -> bool:
    """Whether a checkpoint's config says that some library has quantised it."""
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))


def _check_cpu(option: str, value: Any) -> None:
    places = value.values() if isinstance(value, dict) else [value]
    if any(place not in (None, "auto") and str(place).partition(":")[0] != "cpu" for place in places):
        raise LoadError(f"{option} is {value!r}, but {ONLY_CPU}. Leave it out, or use from_pretrained.")


def _checked(dtype: Any) -> torch.dtype | None:
    if dtype in (None, "auto") or _DTYPES.get(dtype, dtype) in _DTYPES.values():
        return None if dtype == "auto" else _DTYPES.get(dtype, dtype)
    raise LoadError(f"dtype is {dtype!r}. Give torch.float32, torch.bfloat16 or torch.float16, or leave it out.")
