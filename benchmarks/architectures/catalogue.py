"""The architectures, by transformers' `model_type`, in tiny configurations."""

from typing import NamedTuple

VOCABULARY, WIDTH, CLASSES, IMAGE, MELS, FRAMES = 96, 64, 10, 32, 16, 32

# A configuration takes those of these that it knows.
USUAL = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "image_size": IMAGE,
}


class Architecture(NamedTuple):
    model_class: str
    inputs: str
    """The name of a function in `batches`."""
    settings: dict = {}
    optimizer: str | None = None


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_BART = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "init_std": 0.1,
}
_T5 = {"d_kv": 16, "d_ff": 96, "num_hidden_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
_WAVES = {
    "conv_dim": (16, 16),
    "conv_stride": (4, 4),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 16,
    "apply_spec_augment": False,
}
_TOWER = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}

DECODERS = {
    "llama": Architecture("LlamaForCausalLM", "text", {"head_dim": 16}, "AdamW"),
    "mistral": Architecture("MistralForCausalLM", "padded_text", {"head_dim": 16, "sliding_window": 6}),
    "qwen3": Architecture("Qwen3ForCausalLM", "text", {"head_dim": 16}),
    "gemma2": Architecture("Gemma2ForCausalLM", "text", {"head_dim": 16, "query_pre_attn_scalar": 16}),
    "phi3": Architecture("Phi3ForCausalLM", "padded_text", {}, "SGD"),
    "gpt2": Architecture("GPT2LMHeadModel", "padded_text", {}, "AdamW"),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", "text"),
    "gptj": Architecture("GPTJForCausalLM", "text", {"rotary_dim": 8}),
    "opt": Architecture("OPTForCausalLM", "padded_text", {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.1}),
    "bloom": Architecture("BloomForCausalLM", "text"),
    "falcon": Architecture("FalconForCausalLM", "text"),
    "cohere": Architecture("CohereForCausalLM", "text", {"use_qk_norm": True}),
}
MIXTURES_OF_EXPERTS = {
    "mixtral": Architecture("MixtralForCausalLM", "text", {"num_local_experts": 4}),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM",
        "padded_text",
        _EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        "SGD",
    ),
    "olmoe": Architecture("OlmoeForCausalLM", "text", _EXPERTS | {"output_router_logits": True}),
    "gpt_oss": Architecture(
        "GptOssForCausalLM", "text", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM",
        "text",
        {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        | {"moe_intermediate_size": 32, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    ),
}
ENCODERS = {
    "bert": Architecture("BertForMaskedLM", "padded_text", {}, "AdamW"),
    "deberta-v2": Architecture(
        "DebertaV2ForMaskedLM", "padded_text", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
    ),
    "albert": Architecture("AlbertForMaskedLM", "text", {"embedding_size": 32}),
    "modernbert": Architecture(
        "ModernBertForMaskedLM", "padded_text", {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
    ),
}
ENCODER_DECODERS = {
    "t5": Architecture("T5ForConditionalGeneration", "padded_text", _T5, "AdamW"),
    "bart": Architecture("BartForConditionalGeneration", "padded_text", _BART),
    "pegasus": Architecture("PegasusForConditionalGeneration", "text", _BART),
    "switch_transformers": Architecture(
        "SwitchTransformersForConditionalGeneration",
        "text",
        _T5 | {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
}
VISION = {
    "vit": Architecture("ViTForImageClassification", "images", {"patch_size": 8}, "AdamW"),
    "swin": Architecture(
        "SwinForImageClassification",
        "images",
        {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4, "hidden_size": 32}
        | {"num_attention_heads": [2, 4]},
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification", "images", {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        "images",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
        "SGD",
    ),
    "clip": Architecture(
        "CLIPModel",
        "captioned_images",
        {
            "text_config": _TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
            "vision_config": _TOWER | {"image_size": IMAGE, "patch_size": 8},
            "projection_dim": 32,
        },
    ),
}
AUDIO = {
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        "transcribed_speech",
        _BART
        | {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2, "max_target_positions": 32}
        | {"num_key_value_heads": 4, "begin_suppress_tokens": None},
    ),
    "wav2vec2": Architecture("Wav2Vec2ForSequenceClassification", "waveforms", _WAVES, "SGD"),
    "audio-spectrogram-transformer": Architecture(
        "ASTForAudioClassification",
        "spectrograms",
        {"num_mel_bins": MELS, "max_length": FRAMES, "patch_size": 8, "frequency_stride": 6, "time_stride": 6},
    ),
}
STATE_SPACE = {
    "mamba": Architecture("MambaForCausalLM", "short_text", {"state_size": 8, "intermediate_size": 128}, "AdamW"),
    "mamba2": Architecture(
        "Mamba2ForCausalLM", "text", {"state_size": 8, "num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 8}
    ),
    "jamba": Architecture(
        "JambaForCausalLM",
        "short_text",
        _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8, "use_mamba_kernels": False},
    ),
    "rwkv": Architecture("RwkvForCausalLM", "short_text", {"attention_hidden_size": WIDTH}),
}
ARCHITECTURES = DECODERS | MIXTURES_OF_EXPERTS | ENCODERS | ENCODER_DECODERS | VISION | AUDIO | STATE_SPACE
