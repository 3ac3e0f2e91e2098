"""Tiny models that take an image, each with one. Token 63 is the placeholder."""

import torch
import transformers
import zoo


def llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        text_config={"model_type": "llama", **zoo.SIZES},
        image_token_index=63,
    )
    return transformers.LlavaForConditionalGeneration(config), {"pixel_values": torch.randn(1, 3, 8, 8)}


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        text_config={**zoo.SIZES, "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": None},
        image_token_id=63, video_token_id=62, vision_start_token_id=61,
    )  # fmt: skip
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return transformers.Qwen2VLForConditionalGeneration(config), image
