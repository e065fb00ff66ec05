"""FSDP1, Accelerate, and a Hugging Face Trainer with LoRA."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from msprobe_core.cli import main
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.libraries import recorded
from tests.pytorch.processes import Child

pytestmark = pytest.mark.filterwarnings("ignore")


def with_fsdp1(model):
    policy, cpu = ModuleWrapPolicy([recorded.Linear]), torch.device("cpu")
    return recorded.with_adam(
        FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True, device_id=cpu)
    )


def with_accelerate(model):
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def train(loss_of):
        optimizer.zero_grad()
        accelerator.backward(loss := loss_of(model))
        optimizer.step()
        return loss

    return model, train


def on_rank(rank, folder):
    os.chdir(folder)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    # FSDP1 gives a module views of one flat parameter, so only the optimizer's frame has each weight's gradient.
    recorded.check("fsdp1", with_fsdp1, has_module_gradients=False)
    recorded.check("accelerate", with_accelerate, is_sharded=False)


def test_fsdp1_and_accelerate_on_two_ranks(tmp_path):
    assert [child.result() for child in [Child(on_rank, rank, tmp_path) for rank in range(2)]] == [(None, [])] * 2


class Watch(TrainerCallback):
    """Keeps the norms that the program sees on both sides of each update."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.trained = trained
        self.steps.append({"parameters": norms(trained), "gradients": norms({n: w.grad for n, w in trained.items()})})

    def on_optimizer_step(self, *_, **__):
        self.steps[-1]["parameters_after"] = norms(self.trained)


def norms(tensors):
    return {name: float(tensor.detach().double().norm()) for name, tensor in tensors.items()}


def train_with_lora(folder):
    torch.manual_seed(0)
    base = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    model, watch = get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM")), Watch()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 8))]
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    arguments = TrainingArguments(folder, **sizes, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
    Trainer(model, arguments, train_dataset=data, callbacks=[watch]).train()
    return watch.steps


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_a_trainer_with_lora_under_msprobe_run(tmp_path, level):
    expected = Child(train_with_lora, tmp_path).result()[0]
    script = f"from {__name__} import train_with_lora\nassert train_with_lora({str(tmp_path)!r}) == {expected!r}"
    (tmp_path / "train.py").write_text(script)
    command = ["run", "-o", str(tmp_path / "dump"), "--level", level, str(tmp_path / "train.py")]
    assert Child(main, command).result() == (0, [])
    dumps = [read_dump(at.path) for at in find_dumps(tmp_path / "dump")]
    assert [dump.problems for dump in dumps] == [[], []]
    assert {"transformers", "peft", "accelerate"} <= dumps[0].environment["libraries"].keys()
    for dump, seen in zip(dumps, expected):
        (frame,) = (call for call in dump.calls if call.kind == "optimizer")
        for section, values in seen.items():
            assert {leaf.label: leaf.norm for leaf in frame.tensors(section)} == pytest.approx(values, rel=1e-6)
