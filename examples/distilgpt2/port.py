"""GPT-2 in MindSpore, with the porting mistakes that can be planted in one of its blocks."""

import mindspore as ms
from mindspore import nn, ops

FAULTY_BLOCK = 3
MISTAKES = {
    "epsilon": "norm2",  # MindSpore's default of 1e-7, where GPT-2 has 1e-5
    "gelu": "mlp.activation",  # the exact GELU, where GPT-2 has the tanh approximation
    "softmax": "attention",  # over the queries, not the keys
}
"""The Cell of the faulty block that holds each mistake."""


class Attention(nn.Cell):
    def __init__(self, config, mistake):
        super().__init__()
        self.heads = config.n_head
        self.softmax_axis = -2 if mistake == "softmax" else -1
        self.qkv = nn.Dense(config.n_embd, 3 * config.n_embd, weight_init="zeros")
        self.out = nn.Dense(config.n_embd, config.n_embd, weight_init="zeros")

    def construct(self, x, future):
        batch, tokens, width = x.shape
        q, k, v = (part.reshape(batch, tokens, self.heads, -1).swapaxes(1, 2) for part in self.qkv(x).split(width, 2))
        scores = ops.masked_fill(ops.matmul(q, k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5, future, -1e9)
        mixed = ops.matmul(ops.softmax(scores, self.softmax_axis), v)
        return self.out(mixed.swapaxes(1, 2).reshape(batch, tokens, width))


class Mlp(nn.Cell):
    def __init__(self, config, mistake):
        super().__init__()
        self.up = nn.Dense(config.n_embd, 4 * config.n_embd, weight_init="zeros")
        self.activation = nn.GELU(approximate=mistake != "gelu")
        self.down = nn.Dense(4 * config.n_embd, config.n_embd, weight_init="zeros")

    def construct(self, x):
        return self.down(self.activation(self.up(x)))


class Block(nn.Cell):
    def __init__(self, config, mistake):
        super().__init__()
        self.norm1 = nn.LayerNorm((config.n_embd,), epsilon=config.layer_norm_epsilon)
        self.attention = Attention(config, mistake)
        self.norm2 = nn.LayerNorm((config.n_embd,), epsilon=1e-7 if mistake == "epsilon" else config.layer_norm_epsilon)
        self.mlp = Mlp(config, mistake)

    def construct(self, x, future):
        x = x + self.attention(self.norm1(x), future)
        return x + self.mlp(self.norm2(x))


class GPT2(nn.Cell):
    """Its output is the logits of each next token. The head shares its weight with the embedding."""

    def __init__(self, config, mistake=None):
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd, embedding_table="zeros")
        self.positions = nn.Embedding(config.n_positions, config.n_embd, embedding_table="zeros")
        self.blocks = nn.CellList(
            [Block(config, mistake if index == FAULTY_BLOCK else None) for index in range(config.n_layer)]
        )
        self.norm = nn.LayerNorm((config.n_embd,), epsilon=config.layer_norm_epsilon)
        self.head = nn.Dense(config.n_embd, config.vocab_size, weight_init="zeros", has_bias=False)
        self.head.weight = self.tokens.embedding_table

    def construct(self, ids):
        count = ids.shape[1]
        future = ops.triu(ops.ones((count, count), ms.bool_), 1)
        x = self.tokens(ids) + self.positions(ops.arange(count).unsqueeze(0))
        for block in self.blocks:
            x = block(x, future)
        return self.head(self.norm(x))
