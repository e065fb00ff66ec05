"""The transformer ported to MindSpore, under other names and with one mistake. msprobe finds the line."""

import mindspore as ms
from mindspore import nn, ops


class Attention(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Dense(width, 3 * width)
        self.out = nn.Dense(width, width)

    def construct(self, x, future):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        scores = ops.masked_fill(ops.matmul(q, k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5, future, -1e9)
        return self.out(ops.matmul(ops.softmax(scores, -1), v).swapaxes(1, 2).reshape(batch, tokens, width))


class Block(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.attention_norm = nn.LayerNorm((width,), epsilon=1e-5)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm((width,))
        self.mlp = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(approximate=False), nn.Dense(4 * width, width))

    def construct(self, x, future):
        x = x + self.attention(self.attention_norm(x), future)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Cell):
    def __init__(self, vocabulary, width, heads, layers):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.CellList([Block(width, heads) for _ in range(layers)])
        self.norm = nn.LayerNorm((width,), epsilon=1e-5)
        self.head = nn.Dense(width, vocabulary)

    def construct(self, ids, targets):
        future = ops.triu(ops.ones((ids.shape[1], ids.shape[1]), ms.bool_), 1)
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, future)
        logits = self.head(self.norm(x))
        return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))
