"""One step of other kinds of model, each with its own loss: images, encoders, experts, tied and transposed weights."""

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from benchmarks.layouts.collectives import Group, exchange

LENGTHS, VOCABULARY, IGNORED = (9, 4, 7, 6), 60, -100
_SMALL = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, **_SMALL}


def _build(name):
    torch.manual_seed(0)
    if name == "cnn":
        layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(8, 4, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(36, 5))
    if name == "bert":
        return transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=5, **_SHAPE))
    if name == "t5":
        config = transformers.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, **_SMALL)
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    configs = {
        "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=16, **_SMALL),
        "llama": lambda: transformers.LlamaConfig(tie_word_embeddings=True, mlp_bias=True, **_SHAPE),
        "mixtral": lambda: transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=4, **_SHAPE),
    }
    config = configs[name]()
    config.initializer_range = 0.15
    return transformers.AutoModelForCausalLM.from_config(config)


class RowParallel(nn.Module):
    """It wraps a plain layer, and keeps the bias itself."""

    def __init__(self, whole, group):
        super().__init__()
        self.linear, self.bias, self._group = nn.Linear(1, 1, bias=False), whole.bias, group
        self.linear.weight = nn.Parameter(group.mine(whole.weight.detach(), 1))

    def forward(self, x):
        y = exchange(self.linear(x), self._group.add, self._group.keep)
        return y if self.bias is None else y + self.bias


def _shard(model, group, run):
    def cut(layer, name, axis, sections=1):
        if (whole := getattr(layer, name)) is not None:
            parts = [group.mine(part, axis) for part in whole.detach().chunk(sections, axis)]
            setattr(layer, name, nn.Parameter(torch.cat(parts, axis)))

    for path, layer in list(model.named_modules()):
        name = path.rpartition(".")[2]
        if name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_attn", "c_fc"):
            sections, is_transposed = 3 if name == "c_attn" and "chunks_fused" not in run else 1, name[0] == "c"
            cut(layer, "weight", int(is_transposed), sections)
            cut(layer, "bias", 0, sections)
            layer.register_forward_pre_hook(lambda _, given: exchange(given[0], group.keep, group.add))
            if is_transposed:
                layer.nf //= group.size
        elif name in ("o_proj", "down_proj"):
            model.set_submodule(path, RowParallel(layer, group))
        elif name == "c_proj":
            cut(layer, "weight", 0)
            layer.forward = lambda x, layer=layer: exchange(x @ layer.weight, group.add, group.keep) + layer.bias
        elif name == "attn":
            layer.split_size //= group.size


def _loss(name, model, samples, run):
    """The mean loss of some samples, and how many labels that is over."""
    random = torch.Generator().manual_seed(1)
    images, classes = torch.randn(len(LENGTHS), 3, 12, 12, generator=random)[samples], torch.tensor(samples)
    if name == "cnn":
        return nn.functional.cross_entropy(model(images).float(), classes), len(samples)
    texts = [torch.randint(3, VOCABULARY, (length,), generator=random) for length in LENGTHS]
    texts = [texts[at] for at in samples]
    ids = pad_sequence(texts, batch_first=True)
    inputs = {"attention_mask": (ids != 0).long(), "input_ids": ids, "labels": ids.masked_fill(ids == 0, IGNORED)}
    if "packed" in run:
        ids, positions = torch.cat(texts)[None], torch.cat([torch.arange(len(text)) for text in texts])[None]
        inputs = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
    if name in ("bert", "t5"):
        labels = classes if name == "bert" else torch.stack([text[:3].flip(0) for text in texts])
        return model(**inputs | {"labels": labels}).loss, len(samples)
    return model(**inputs).loss, sum(len(text) - 1 for text in texts)


def run(run, recording):
    name, (tensor, data) = run.get("model"), (run.count("tp"), run.count("dp"))
    model = plain = _build(name).eval()
    whole = {key: one.shape for key, one in plain.named_parameters()}
    if tensor > 1:
        _shard(plain, Group(dist.group.WORLD), run)
    before = {key: one.detach().clone() for key, one in plain.named_parameters() if one.shape == whole.get(key)}
    if "scaled" in run and dist.get_rank() == 1:
        plain.get_submodule(run.get("scaled")).register_forward_hook(_scale)
    if data > 1:
        model = (
            fully_shard(plain, mesh=init_device_mesh("cpu", (data,)))
            if "fsdp" in run
            else DistributedDataParallel(plain)
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    parts = torch.tensor([3, 0, 1, 2] if data > 1 else [0, 2, 1, 3]).view(data, run.count("micro"), -1)
    counted = sum(LENGTHS) - len(LENGTHS) if name in ("llama", "gpt2", "mixtral") else len(LENGTHS)
    debugger = recording(model=model)
    for number, samples in enumerate(parts[dist.get_rank() % data].tolist(), 1):
        debugger.start()
        with torch.autocast("cpu", enabled="autocast" in run):
            loss, count = _loss(name, model, samples, run)
        (loss / run.count("micro") if "mean_of_means" in run else loss * count * data / counted).backward()
        if number == run.count("micro") and "no_update" not in run:
            optimizer.step()
        debugger.stop()
        if number == run.count("micro") or "step_each" in run:
            debugger.step()
    gradients = {key: one.grad for key, one in plain.named_parameters() if key in before and "key.bias" not in key}
    return {key: (range(one.numel()), one.full_tensor() if "fsdp" in run else one) for key, one in gradients.items()}


def _scale(_, __, output):
    return (output[0] * 1.05, *output[1:]) if isinstance(output, tuple) else output * 1.05
