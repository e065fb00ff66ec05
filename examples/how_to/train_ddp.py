"""train.py on several processes, with a common mistake: each takes the mean over its own labels."""

import torch
import torch.distributed as dist
from classifier import Classifier, batches
from torch.nn import functional as F

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids, labels in batches():
    optimizer.zero_grad()
    F.cross_entropy(model(ids.chunk(ranks)[rank]), labels.chunk(ranks)[rank]).backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
