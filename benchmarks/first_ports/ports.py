"""Ports of a T5 encoder, a Llama and a ViT, with their own names and fused projections. `wrong` names the mistakes."""

import numpy as np

WIDTH, HEADS, KEY_HEADS, SIZE, HIDDEN, LAYERS, VOCABULARY = 32, 4, 2, 8, 48, 2, 50
BUCKETS, ROTARY_BASE, IMAGE, PATCH = 8, 500.0, 12, 4


def rms_norm(kit, eps):
    class Norm(kit.Module):
        def __init__(self):
            super().__init__()
            self.gain = kit.parameter(np.ones(WIDTH, np.float32))

        def construct(self, x):
            return x * kit.ops.rsqrt((x * x).mean(-1, True) + eps) * self.gain

    return Norm()


def heads_of(x):
    return x.reshape(x.shape[0], x.shape[1], -1, SIZE).swapaxes(1, 2)


def block(kit, norm_a, mixer, norm_b, feed):
    class Block(kit.Module):
        def __init__(self):
            super().__init__()
            self.norm_a, self.mixer, self.norm_b, self.feed = norm_a, mixer, norm_b, feed

        def construct(self, x, *shared):
            x = x + self.mixer(self.norm_a(x), *shared)
            return x + self.feed(self.norm_b(x))

    return Block()


def feed_forward(kit, activation, bias):
    class Feed(kit.Module):
        def __init__(self):
            super().__init__()
            self.widen, self.shrink = kit.Linear(WIDTH, HIDDEN, bias), kit.Linear(HIDDEN, WIDTH, bias)

        def construct(self, x):
            return self.shrink(activation(self.widen(x)))

    return Feed()


def t5(kit, wrong):
    class Mixer(kit.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.proj = kit.Linear(WIDTH, 3 * WIDTH, False), kit.Linear(WIDTH, WIDTH, False)

        def construct(self, x, bias, mask):
            q, k, v = map(heads_of, self.qkv(x).chunk(3, -1))
            scores = q @ k.swapaxes(-1, -2)
            if "scale" in wrong:
                scores = scores / SIZE**0.5
            scores = scores + (bias.swapaxes(-1, -2) if "bias" in wrong else bias)
            scores = scores + (mask if "mask" in wrong else (1 - mask) * -1e9)
            return self.proj((kit.ops.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(x.shape))

    def activation(x):
        return kit.functional.gelu(x) if "activation" in wrong else kit.functional.relu(x)

    class Encoder(kit.Module):
        def __init__(self):
            super().__init__()
            self.words, self.distances = kit.Embedding(VOCABULARY, WIDTH), kit.Embedding(BUCKETS, HEADS)
            parts = (
                (rms_norm(kit, 1e-6), Mixer(), rms_norm(kit, 1e-6), feed_forward(kit, activation, False))
                for _ in range(LAYERS)
            )
            self.stack = kit.List([block(kit, *own) for own in parts])
            self.last = rms_norm(kit, 1e-2 if "epsilon" in wrong else 1e-6)

        def construct(self, ids, mask):
            bias = self.distances(kit.tensor(buckets(ids.shape[1]))).permute(2, 0, 1)[None]
            x = self.words(ids)
            for layer in self.stack:
                x = layer(x, bias, mask[:, None, None, :].float())
            return self.last(x)

    return Encoder()


def buckets(length, farthest=16):
    ahead = np.arange(length) - np.arange(length)[:, None]
    half, exact = BUCKETS // 2, BUCKETS // 4
    far = exact + np.log(np.maximum(abs(ahead), 1) / exact) / np.log(farthest / exact) * (half - exact)
    return (ahead > 0) * half + np.where(abs(ahead) < exact, abs(ahead), np.minimum(far.astype(np.int64), half - 1))


def llama(kit, wrong):
    def rotated(x, cos, sin):
        first, second = (x[..., ::2], x[..., 1::2]) if "pairs" in wrong else x.chunk(2, -1)
        parts = [first * cos - second * sin, second * cos + first * sin]
        return kit.ops.stack(parts, -1).reshape(x.shape) if "pairs" in wrong else kit.ops.cat(parts, -1)

    def shared(x):
        if "sharing" in wrong:
            return kit.ops.cat([x] * (HEADS // KEY_HEADS), 1)
        return kit.ops.stack([x] * (HEADS // KEY_HEADS), 2).reshape(x.shape[0], HEADS, -1, SIZE)

    class Mixer(kit.Module):
        def __init__(self):
            super().__init__()
            self.qkv = kit.Linear(WIDTH, WIDTH + 2 * KEY_HEADS * SIZE, False)
            self.proj = kit.Linear(WIDTH, WIDTH, False)

        def construct(self, x):
            length, base = x.shape[1], 10000.0 if "base" in wrong else ROTARY_BASE
            angles = kit.tensor(np.outer(range(length), base ** (-np.arange(0, SIZE, 2) / SIZE)).astype(np.float32))
            q, k, v = map(heads_of, self.qkv(x).split([WIDTH, KEY_HEADS * SIZE, KEY_HEADS * SIZE], -1))
            q, k = (rotated(part, angles.cos(), angles.sin()) for part in (q, k))
            future = kit.tensor(np.triu(np.ones((length, length), bool), 2 if "mask" in wrong else 1))
            scores = (q @ shared(k).swapaxes(-1, -2) * SIZE**-0.5).masked_fill(future, -1e9)
            return self.proj((kit.ops.softmax(scores, -1) @ shared(v)).swapaxes(1, 2).reshape(x.shape))

    class Feed(kit.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.shrink = kit.Linear(WIDTH, 2 * HIDDEN, False), kit.Linear(HIDDEN, WIDTH, False)

        def construct(self, x):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.shrink((kit.functional.gelu if "activation" in wrong else kit.functional.silu)(gate) * up)

    class Decoder(kit.Module):
        def __init__(self):
            super().__init__()
            self.words = kit.Embedding(VOCABULARY, WIDTH)
            parts = ((rms_norm(kit, 1e-6), Mixer(), rms_norm(kit, 1e-6), Feed()) for _ in range(LAYERS))
            self.stack = kit.List([block(kit, *own) for own in parts])
            self.last = rms_norm(kit, 1e-6)

        def construct(self, ids):
            x = self.words(ids)
            for layer in self.stack:
                x = layer(x)
            return self.last(x)

    return Decoder()


def vit(kit, wrong):
    class Mixer(kit.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.proj = kit.Linear(WIDTH, 3 * WIDTH), kit.Linear(WIDTH, WIDTH)

        def construct(self, x):
            q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(0)
            scores = (q * (WIDTH if "scale" in wrong else SIZE) ** -0.5) @ k.swapaxes(-1, -2)
            mixed = kit.ops.softmax(scores, -2 if "axis" in wrong else -1) @ v
            return self.proj((mixed if "joining" in wrong else mixed.swapaxes(1, 2)).reshape(x.shape))

    def activation(x):
        return x * kit.ops.sigmoid(1.702 * x) if "activation" in wrong else kit.functional.gelu(x)

    class Classifier(kit.Module):
        def __init__(self):
            super().__init__()
            self.first = kit.parameter(np.zeros((1, 1, WIDTH), np.float32))
            self.places = kit.parameter(np.zeros((1, 1 + (IMAGE // PATCH) ** 2, WIDTH), np.float32))
            self.patches = kit.Patches(3, WIDTH, PATCH)
            parts = (
                (kit.LayerNorm(WIDTH, 1e-12), Mixer(), kit.LayerNorm(WIDTH, 1e-12), feed_forward(kit, activation, True))
                for _ in range(LAYERS)
            )
            self.stack = kit.List([block(kit, *own) for own in parts])
            self.last = kit.LayerNorm(WIDTH, 1e-3 if "epsilon" in wrong else 1e-12)

        def construct(self, images):
            x = self.patches(images).reshape(len(images), WIDTH, -1).swapaxes(1, 2)
            x = kit.ops.cat([self.first.broadcast_to((len(images), 1, WIDTH)), x], 1) + self.places
            for layer in self.stack:
                x = layer(x)
            return self.last(x)

    return Classifier()
