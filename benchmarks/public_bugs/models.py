"""What several cases share: batches, small decoders, and their gradients."""

import torch

VOCABULARY, WIDTH = 128, 64


def tokens(step=0, shape=(4, 32)):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(step))


def decoder(cls, **settings):
    """Two layers, with norm weights that have left their initial values."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    model = cls(cls.config_class(**sizes, **heads, initializer_range=0.05, use_cache=False, **settings))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def cast_weights(model, dtype):
    """As loading in that dtype does, this leaves the rotary frequencies in float32."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def gradients(model):
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
