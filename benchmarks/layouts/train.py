"""Train the decoder in any mix of data, tensor, sequence, context and pipeline parallelism."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from benchmarks.layouts import decoder
from benchmarks.layouts.collectives import Group
from benchmarks.layouts.decoder import IGNORED, LAYERS, VOCABULARY, WIDTH

BATCH, LENGTH, LARGEST_NORM = 8, 12, 0.25


def run(run, recording):
    axes = ("pp", "dp", "cp", "tp")
    mesh = init_device_mesh("cpu", tuple(map(run.count, axes)), mesh_dim_names=axes)
    trainer = Trainer(run, mesh)
    debugger = recording(model=trainer.models if len(trainer.models) > 1 else trainer.models[0])
    losses = []
    for step in range(run.count("steps")):
        with debugger:
            loss = trainer.step(step)
        losses.append(float(trainer.context.add(trainer.data.add(trainer.stages.add(torch.tensor(float(loss)))))))
    return trainer.updates() | {"loss": (range(len(losses)), losses)}


def batch(run, step):
    random = torch.Generator().manual_seed(step + 100 * ("other_data" in run))
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=random)
    tokens[:, 0] = 1  # all begin alike, as texts do
    labels = tokens[:, 1:].clone()
    if "prompts" in run:
        labels[torch.arange(LENGTH) < torch.arange(BATCH)[:, None]] = IGNORED
    return tokens[:, :-1], labels


class Trainer:
    def __init__(self, run, mesh):
        self.run, self.mesh = run, mesh
        self.stages, self.data, self.context, self.tensor = (Group(mesh.get_group(axis)) for axis in range(4))
        by_hand = Group(mesh.get_group("cp")) if "dtensor" in run else self.tensor  # that group has one rank
        self.split = decoder.Split(run, by_hand, self.context)
        self.whole = decoder.whole_weights("experts" in run)
        self.chunks = self.stages.size * run.count("virtual")
        self.numbers = range(self.stages.rank, self.chunks, self.stages.size)
        layers = [part.tolist() for part in torch.arange(LAYERS).tensor_split(self.chunks)]
        self.models = [decoder.load(decoder.Decoder(self.split, layers[at]), self.whole) for at in self.numbers]
        self.before = [{name: one.detach().clone() for name, one in model.named_parameters()} for model in self.models]
        self.model = self._wrapped(self.models[0])
        self.named = [item for model in self.models for item in model.named_parameters()]
        kind, rate = (torch.optim.AdamW, 1e-2) if "adam" in run else (torch.optim.SGD, 0.5)
        if "rate" in run and run.get("rate") in ("all", str(dist.get_rank())):
            rate *= 1.5
        self.optimizer = kind([parameter for _, parameter in self.named], lr=rate, foreach=False)

    def _wrapped(self, model):
        run = self.run
        if "checkpoint" in run:
            for layer in model.layers.values():
                layer.forward = lambda *given, forward=layer.forward: checkpoint(forward, *given, use_reentrant=False)
        if "dtensor" in run:
            styles.parallelize_module(model, self.mesh["tp"], _plan("sp" in run))
        if "fsdp" in run:
            for module in (*model.layers.values(), model):
                fully_shard(module, mesh=self.mesh["dp"])
                if "sums" in run:
                    module.set_gradient_divide_factor(1.0)
                    module.set_force_sum_reduction_for_comms(True)
        return DistributedDataParallel(model, process_group=self.data.group) if "ddp" in run else model

    def step(self, step):
        """Returns this rank's part of the loss."""
        run, (tokens, labels) = self.run, batch(self.run, step)
        counted = (labels != IGNORED).sum()
        samples = torch.arange(BATCH)
        if "shuffled" in run:
            samples = torch.randperm(BATCH, generator=torch.Generator().manual_seed(1))
        samples = samples.view(-1, self.data.size).T if "interleaved" in run else samples.view(self.data.size, -1)
        mine = samples[0 if "same_data" in run else self.data.rank]
        parts = mine.tensor_split([1, len(mine) // 2] if "ragged" in run else run.count("micro"))

        def loss_of(logits, labels):
            total = decoder.summed_loss(logits, labels, self.split)
            if run.get("weighted") == str(dist.get_rank()):
                total = total / 2
            if run.get("smoothed") in ("all", str(dist.get_rank())):
                total = 0.9 * total - 0.1 * logits.log_softmax(-1).mean(-1).sum()
            if "mean_of_means" in run:
                return total / (labels != IGNORED).sum() / len(parts)
            return total / counted * self.data.size * (len(parts) if "undivided" in run else 1)

        self.optimizer.zero_grad()
        if "schedule" in run:
            loss = self._scheduled(tokens[mine], labels[mine], loss_of)
        else:
            loss = self._by_hand([(tokens[part], labels[part]) for part in parts], loss_of)
        if "clips_first" in run:
            torch.nn.utils.clip_grad_norm_([parameter for _, parameter in self.named], LARGEST_NORM)
        self._reduce()
        if "clips" in run:
            self._clip()
        self.optimizer.step()
        return loss / self.data.size

    def _by_hand(self, batches, loss_of):
        run, stage, total, waiting = self.run, self.stages, 0.0, []
        places = torch.arange(LENGTH).view(2 * self.context.size, -1)
        places = places[[self.context.rank, -1 - self.context.rank]].flatten()  # an early and a late piece
        for number, (x, labels) in enumerate(batches):
            x, labels, last = x[:, places], labels[:, places], number == len(batches) - 1
            positions = (torch.arange(len(places)) if "local_positions" in run else places).expand(len(x), -1)
            if stage.rank:
                x = torch.empty(len(x), LENGTH // (self.tensor.size if "sp" in run else 1), WIDTH)
                dist.recv(x, group=stage.group, group_src=stage.rank - 1)
                x.requires_grad_()
            with self.model.no_sync() if "ddp" in run and (not last or "never_syncs" in run) else nullcontext():
                y = self.model(x, positions)
                if stage.rank == stage.size - 1:
                    if "zeroes_each" in run:
                        self.optimizer.zero_grad()
                    y = loss_of(y, labels)
                    y.backward()
                    total += y.item()
                else:
                    dist.send(y.detach(), group=stage.group, group_dst=stage.rank + 1)
            waiting.append((x, y))
        for x, y in waiting[:: -1 if "returns_backwards" in run and stage.rank else 1]:
            if stage.rank < stage.size - 1:
                gradient = torch.empty_like(y)
                dist.recv(gradient, group=stage.group, group_src=stage.rank + 1)
                y.backward(gradient)
            if stage.rank:
                dist.send(x.grad, group=stage.group, group_dst=stage.rank - 1)
        return total

    def _scheduled(self, tokens, labels, loss_of):
        group, losses = self.stages.group, []
        stages = [
            PipelineStage(model, at, self.chunks, "cpu", group=group) for model, at in zip(self.models, self.numbers)
        ]
        kind, stages = (ScheduleInterleaved1F1B, stages) if len(stages) > 1 else (Schedule1F1B, stages[0])
        schedule = kind(stages, self.run.count("micro"), loss_of, scale_grads="divides_twice" in self.run)
        if self.stages.rank == self.stages.size - 1:
            schedule.step(target=labels, losses=losses)
        else:
            schedule.step(*[tokens][: self.stages.rank == 0])
        return sum(loss.item() for loss in losses)

    def _is_sharded(self, name):
        return any(part.shape != self.whole[key].shape for key, part in self._shares(self.whole)[name].items())

    def _shares(self, whole):
        return {name: parts for model in self.models for name, parts in model.shares(whole).items()}

    def _reduce(self):
        run = self.run
        for name, parameter in self.named:
            path = name.rpartition(".")[0]
            if isinstance(parameter, DTensor) or "ddp" in run or run.get("unreduced") == path:
                continue
            sees_all_tokens = self._is_sharded(name) or (self.split.inline and name.endswith("out.bias"))
            if "sp" in run and not sees_all_tokens:
                parameter.grad = self.tensor.add(parameter.grad)
            if self.context.size > 1:
                parameter.grad = self.context.add(parameter.grad)
            if self.data.size > 1:
                parameter.grad = self.data.add(parameter.grad) / (1 if "sums" in run else self.data.size)
            if run.get("reduced_again") == path:
                parameter.grad = self.tensor.add(parameter.grad)

    def _clip(self):
        parameters = [parameter for _, parameter in self.named]
        if self.run.get("clips") == "locally" or "fsdp" in self.run:
            torch.nn.utils.clip_grad_norm_(parameters, LARGEST_NORM)
            return
        copies = [1 if self._is_sharded(name) else self.tensor.size for name, _ in self.named]
        squares = sum(parameter.grad.square().sum() / count for parameter, count in zip(parameters, copies))
        torch.nn.utils.clip_grads_with_norm_(parameters, LARGEST_NORM, self.stages.add(self.tensor.add(squares)).sqrt())

    def updates(self):
        places = {name: torch.arange(weight.numel()).view(weight.shape) for name, weight in self.whole.items()}
        results = {}
        for model, before in zip(self.models, self.before):
            shares = model.shares(places)
            for name, after in model.named_parameters():
                update = (after.full_tensor() if isinstance(after, DTensor) else after).detach() - before[name]
                if update.dtype == torch.bfloat16:  # its weights are too coarse to show a step
                    update = after.grad * -self.optimizer.defaults["lr"]
                parts = update.float().split([len(part) for part in shares[name].values()])
                results |= {key: (where, part) for (key, where), part in zip(shares[name].items(), parts)}
        return results


def _plan(by_sequence):
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "embed": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": styles.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    for name in ("attn.out", "mlp.out"):
        plan[f"layers.*.{name}"] = styles.RowwiseParallel(output_layouts=between)
    for name in ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up"):
        plan[f"layers.*.{name}"] = styles.ColwiseParallel(input_layouts=between)
    norms = ("layers.*.norm1", "layers.*.norm2", "norm") if by_sequence else ()
    return plan | {name: styles.SequenceParallel(use_local_output=True) for name in norms}
