"""The models, their inputs and their files."""

import torch
import transformers
from huggingface_hub import hf_hub_download

TEXTS = ["The quick brown fox jumps over the lazy dog near the bank.", "Short one."]
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_LAYERS = {**LAYERS, "intermediate_size": 128, "vocab_size": 200, "use_cache": False}
SMALL = {
    "small_bert": (transformers.AutoModel, "bert", TEXT_LAYERS),
    "small_gpt2": (transformers.AutoModelForCausalLM, "gpt2", {**TEXT_LAYERS, "bos_token_id": 1, "eos_token_id": 1}),
    "small_llama": (transformers.AutoModelForCausalLM, "llama", {**TEXT_LAYERS, "num_key_value_heads": 2}),
    "small_vit": (transformers.AutoModelForImageClassification, "vit", {**LAYERS, "image_size": 64, "num_labels": 10}),
    "small_resnet": (
        transformers.AutoModelForImageClassification,
        "resnet",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 10},
    ),
}
PRETRAINED = {
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", {}),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2", {"use_cache": False}),
    "vit": (transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", {}),
    "resnet": (transformers.AutoModelForImageClassification, "microsoft/resnet-50", {}),
}


class Positional(torch.nn.Module):
    """The TorchScript exporter gives a model no keywords. This one has the model's children, so its paths stay."""

    def __init__(self, model, names):
        super().__init__()
        self._modules.update(model.named_children())
        self.call = lambda *tensors: model.forward(**dict(zip(names, tensors)))

    def forward(self, *tensors):
        return tuple(self.call(*tensors).values())


def load(name):
    """The model and its keywords. They are the same for each seed, so that one export serves all."""
    torch.manual_seed(0)
    auto, source, settings = (SMALL | PRETRAINED)[name]
    if name in SMALL:
        model = auto.from_config(transformers.AutoConfig.for_model(source, **settings))
        for weight in filter(torch.is_floating_point, model.state_dict().values()):
            weight.add_(0.05 * torch.randn_like(weight))
    else:
        model = auto.from_pretrained(source, **settings)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 64)
        return model.eval(), {"pixel_values": torch.randn(1, 3, size, size)}
    if name in SMALL:
        mask = torch.tensor([[1] * 9, [1] * 6 + [0] * 3])
        return model.eval(), {"input_ids": torch.randint(5, 200, (2, 9)), "attention_mask": mask}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = TEXTS if tokenizer.pad_token else TEXTS[:1]
    return model.eval(), dict(tokenizer(texts, padding=len(texts) > 1, return_tensors="pt"))


def hub_file(name):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def files(name, model, inputs, folder):
    """By their origin. An export that the folder has already is not made again."""
    if name == "minilm":
        return {"hub": hub_file("model")}
    folder.mkdir(exist_ok=True)
    found = {"dynamo": folder / f"{name}.dynamo.onnx"}
    if not found["dynamo"].exists():
        torch.onnx.export(model, (), found["dynamo"], kwargs=inputs, verbose=False)
    if name in (*SMALL, "resnet") and name != "small_gpt2":  # TorchScript cannot export GPT-2's mask
        found["torchscript"] = folder / f"{name}.torchscript.onnx"
        if not found["torchscript"].exists():
            wrapped, tensors = Positional(model, list(inputs)).eval(), tuple(inputs.values())
            torch.onnx.export(wrapped, tensors, found["torchscript"], dynamo=False, input_names=list(inputs))
    return found
