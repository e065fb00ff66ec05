"""What goes wrong between ranks and micro-batches. The first rule that applies gives the reason."""

from msprobe_core.compare.rules.layout.parallel.bias_on_every_rank import bias_on_every_rank
from msprobe_core.compare.rules.layout.parallel.local_clipping import local_clipping
from msprobe_core.compare.rules.layout.parallel.loss_weight import loss_weight
from msprobe_core.compare.rules.layout.parallel.mean_of_means import mean_of_means
from msprobe_core.compare.rules.layout.parallel.missing_reduction import missing_reduction
from msprobe_core.compare.rules.layout.parallel.other_loss import other_loss
from msprobe_core.compare.rules.layout.parallel.replicas_disagree import replicas_disagree
from msprobe_core.compare.rules.layout.parallel.shard_order import shard_order
from msprobe_core.compare.rules.layout.parallel.wrong_reduction import wrong_reduction

RULES = (
    missing_reduction,
    bias_on_every_rank,
    wrong_reduction,
    shard_order,
    mean_of_means,
    other_loss,
    loss_weight,
    local_clipping,
    replicas_disagree,
)
