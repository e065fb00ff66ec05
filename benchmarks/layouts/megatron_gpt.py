"""Train Megatron Core's GPTModel over gloo. Each line that stands in for a GPU is marked "CPU"."""

import contextlib
import warnings

import torch

with warnings.catch_warnings(action="ignore"):  # it asks for libraries that need a GPU
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, BATCH = 64, 8, 2


def run(run, recording):
    torch.compiler.set_stance("force_eager")  # CPU: the fused functions stay plain Python
    torch.cuda.current_device = lambda: "cpu"  # CPU: where Megatron makes its buffers
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext  # CPU: dropout is off
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=run.count("tp"))
    model = _build(run)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)  # CPU: the default mask is made on "cuda"
    with recording(model=model):
        loss = model(tokens[:, :-1], torch.arange(LENGTH).expand(BATCH, -1), future, labels=tokens[:, 1:]).mean()
        loss.backward()
        optimizer.step()
    parallel_state.destroy_model_parallel()
    replicated = [(name, one) for name, one in model.named_parameters() if "norm" in name or "position" in name]
    updates = {name: (range(one.numel()), one.detach() - before[name]) for name, one in replicated}
    return updates | {"loss": ([0], [loss.item()])}


def _build(run):
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu} if "gated" in run else {}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=run.count("tp"),
        use_cpu_initialization=True,  # CPU: each rank draws a whole weight and keeps its shard
        **gated,
    )
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=VOCABULARY, max_sequence_length=LENGTH)
    if "no_reduction" in run:
        model.get_submodule(run.get("no_reduction")).explicit_expert_comm = True
    if "no_backward_reduction" in run:
        layer = model.get_submodule(run.get("no_backward_reduction"))
        layer.allreduce_dgrad, layer.disable_grad_reduce = False, True
    return model
