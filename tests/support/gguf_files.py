"""The files that `scripts/gguf_fixtures.py` made with llama.cpp, and altered copies of them."""

import functools
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

import anpd

FOLDER = Path(__file__).parents[1] / "data" / "gguf"
LOGITS = load_file(FOLDER / "logits.safetensors")
IDS = LOGITS.pop("input_ids")
F32 = gguf.GGMLQuantizationType.F32


def path(name):
    return FOLDER / f"{name}{'-00001-of-00002' * name.endswith('parts')}.gguf"


def load(name, **options):
    """The model, which never ends its answer."""
    model = anpd.load_model(path(name), **options)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


shared = functools.cache(load)  # for tests that leave the model as it is


def rewritten(name, folder, settings=None, tensors=None, matrices=None):
    """A copy with other `settings` and `tensors`, where None leaves one out, and `matrices` as its matrices' type."""
    parts = [gguf.GGUFReader(part) for part in sorted(FOLDER.glob(path(name).name.replace("00001", "*")))]
    own = {key: field for key, field in parts[0].fields.items() if not key.startswith(("GGUF.", "split."))}
    values = {key: field.contents() for key, field in own.items()} | (settings or {})
    writer = gguf.GGUFWriter(target := folder / f"{name}.gguf", values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            kept = key in own and key not in (settings or {})
            writer.add_key_value(key, value, *own[key].types if kept else [gguf.GGUFValueType.get_type(value)])
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for part in parts for tensor in part.tensors}
    for key, (data, kind) in (stored | {key: (data, None) for key, data in (tensors or {}).items()}).items():
        if matrices is not None and kind not in (None, F32):
            data, kind = gguf.quantize(gguf.dequantize(data, kind), matrices), matrices
        if data is not None:
            writer.add_tensor(key, np.array(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
