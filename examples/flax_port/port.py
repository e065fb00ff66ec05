"""The encoder in Flax's linen."""

from flax import linen as nn


class Tagger(nn.Module):
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, ids, train):
        x = nn.Embed(100, 32, name="embed")(ids)
        attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=not train, name="attention")
        dropout = nn.Dropout(0.1, deterministic=not train)
        x = nn.LayerNorm(self.epsilon, name="norm1")(x + dropout(attention(x)))
        hidden = dropout(nn.gelu(nn.Dense(64, name="up")(x), approximate=False))
        x = nn.LayerNorm(self.epsilon, name="norm2")(x + dropout(nn.Dense(32, name="down")(hidden)))
        return nn.Dense(5, name="head")(x)
