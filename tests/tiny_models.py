"""Pretrained models in miniature, with random weights, in folders as the hub lays them out."""

import json
import shutil
from pathlib import Path

import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 25, "intermediate_size": 32, "initializer_range": 0.3, **SIZES}
CONFIGS = {
    "bert": TEXT | {"max_position_embeddings": 24},
    "roberta": TEXT,
    "mpnet": TEXT,
    "distilbert": {"vocab_size": 25, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    "gpt2": {"vocab_size": 25, "n_embd": 16, "n_layer": 1, "n_head": 2, "eos_token_id": 0},
    "llama": TEXT | {"tie_word_embeddings": True, "eos_token_id": 0},
    "gpt_neox": TEXT | {"tie_word_embeddings": True, "eos_token_id": 0},
    "mamba": {"vocab_size": 25, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "vit": SIZES | {"intermediate_size": 32, "image_size": 24, "patch_size": 8},
    "dinov2": SIZES | {"image_size": 24, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}


def tiny(kind, tokenizer=None, folder="tiny", seed=0, is_sentence_encoder=False):
    """Write the model, and return the settings that choose it."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    if tokenizer:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    elif "vocab_size" not in CONFIGS[kind]:
        processor = {"image_processor_type": "ViTImageProcessor", "size": 24}
        processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    if is_sentence_encoder:
        Path(folder, "1_Pooling").mkdir(exist_ok=True)
        Path(folder, "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return f"model=transformer model.pretrained={folder}"
