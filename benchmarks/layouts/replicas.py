"""More ranks than a machine can hold: one tensor-parallel group plays each data-parallel replica in turn.

The options are `tp`, `replicas`, the number of `sequences` in all, and `eps_on_rank`, which plants a fault there.
"""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.layouts import decoder
from benchmarks.layouts.collectives import Group

LENGTH, FAULTY = 12, "layers.2.norm2"


def run(run, recording):
    group, replicas = Group(dist.group.WORLD), run.count("replicas")
    split = decoder.Split(run, group, Group(dist.new_subgroups(1)[0]))
    model = decoder.Decoder(split)
    tokens = torch.randint(
        decoder.VOCABULARY, (run.count("sequences"), LENGTH + 1), generator=torch.Generator().manual_seed(0)
    )
    batches, whole = tokens.chunk(replicas), decoder.whole_weights(experts=False)
    faulty_replica, faulty_place = divmod(int(run.get("eps_on_rank", -1)), group.size)

    def backward(batch, is_faulty):
        model.get_submodule(FAULTY).eps = 0.1 if is_faulty and group.rank == faulty_place else 1e-5
        (decoder.summed_loss(model(batch[:, :-1]), batch[:, 1:], split) / (len(batches[0]) * LENGTH)).backward()

    # What the replicas would get from averaging their gradients.
    decoder.load(model, whole)
    backward(torch.cat([batch for replica, batch in enumerate(batches) if replica != faulty_replica]), False)
    if faulty_replica >= 0:
        backward(batches[faulty_replica], True)
    averaged = [parameter.grad / replicas for parameter in model.parameters()]

    optimizer, dump = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), Path(recording.keywords["dump_path"])
    with_steps = dump.with_name("steps")
    debugger = recording(model=model, dump_path=str(with_steps))
    for replica, batch in enumerate(batches):
        decoder.load(model, whole).zero_grad()
        with debugger:
            backward(batch, replica == faulty_replica)
            for parameter, gradient in zip(model.parameters(), averaged):
                parameter.grad = gradient.clone()
            optimizer.step()
    debugger.close()
    for replica in range(replicas):
        _renumber(with_steps, dump, replica, group, replicas)
    return {}


def _renumber(source, dump, replica, group, replicas):
    """Each step of this rank becomes a rank of step 0."""
    rank = replica * group.size + group.rank
    (dump / "step0").mkdir(parents=True, exist_ok=True)
    folder = Path(shutil.move(source / f"step{replica}/rank{group.rank}", dump / f"step0/rank{rank}"))
    text = (folder / "dump.json").read_text()
    for key, old, new in (
        ("step", replica, 0),
        ("rank", group.rank, rank),
        ("world_size", group.size, group.size * replicas),
    ):
        assert f'"{key}":{old},' in text
        text = text.replace(f'"{key}":{old},', f'"{key}":{new},', 1)
    (folder / "dump.json").write_text(text)
