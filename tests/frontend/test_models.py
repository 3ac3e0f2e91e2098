"""Loading the model that a command or the server names."""

import json

import pytest
import torch
import transformers
import zoo
from commands import save_model

from anpd.errors import UserError
from anpd.frontend import models
from anpd.kernels import launch


@pytest.mark.parametrize("has_accelerate", [False, True])
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_loaded_model_gives_one_answer_whatever_its_config_asks(tmp_path, monkeypatch, name, has_accelerate):
    monkeypatch.setattr(transformers.utils, "is_accelerate_available", lambda: has_accelerate)
    folder = save_model(tmp_path, name, max_position_embeddings=100)
    settings = {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings | {"decoder_start_token_id": 1}))
    loaded = models.load(models.source_of(folder), "auto", "cpu")
    assert loaded.positions == 100
    assert len(loaded.model.generate(**loaded.inputs(["one"], 3), **loaded.options(3, 0))) == 1


def test_a_model_that_has_no_text_only_class_is_loaded_whole(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=zoo.SIZES | {"model_type": "llama"})
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    loaded = models.load(models.source_of(str(tmp_path)), "auto", "cpu", zoo.tokenizer())
    assert loaded.model.generate(**loaded.inputs(["one"], 3), **loaded.options(3, 0)).shape == (1, 6)


def test_a_missing_device_is_named_before_anything_is_loaded():
    with pytest.raises(UserError, match=r"'abacus' is not available: .* Try --device cpu"):
        models.load(models.source_of("no/where"), "auto", "abacus")


@pytest.mark.parametrize(
    ("has_float16", "asked", "dtype"),
    [(True, "auto", torch.float16), (False, "auto", torch.float32), (False, "float16", torch.float16)],
)
def test_float16_is_widened_only_if_unasked_and_without_kernels(
    tmp_path, monkeypatch, warned, has_float16, asked, dtype
):
    monkeypatch.setattr(launch, "KINDS", {torch.float16: 0} if has_float16 else {})
    zoo.build(dtype=torch.float16).save_pretrained(tmp_path)
    assert models.load(models.source_of(str(tmp_path)), asked, "cpu", zoo.tokenizer()).model.dtype is dtype
    assert any("loaded in float32" in line for line in warned()) == (dtype is torch.float32)
