"""The environment variables and packages that can change a run's numbers."""

import re
from collections.abc import Mapping
from importlib.metadata import distributions
from typing import Any

from msprobe_core.io.free_text import conceal, digest

# A pack is sent to other people, so it holds no variable but these. Each has the value that means the same as unset.
VARIABLES: dict[str, str | None] = {
    **dict.fromkeys(
        """
        HCCL_DETERMINISTIC NCCL_DETERMINISTIC LCCL_DETERMINISTIC ASCEND_LAUNCH_BLOCKING CUDA_LAUNCH_BLOCKING
        HCCL_INTRA_ROCE_ENABLE CLOSE_MATMUL_K_SHIFT TORCH_ALLOW_TF32_CUBLAS_OVERRIDE FLASH_ATTENTION_DETERMINISTIC
        TORCHDYNAMO_DISABLE TORCH_COMPILE_DISABLE VLLM_BATCH_INVARIANT INF_NAN_MODE_FORCE_DISABLE
        """.split(),
        "0",
    ),
    **dict.fromkeys(
        """
        HCCL_ALGO NCCL_ALGO NCCL_PROTO NCCL_NVLS_ENABLE NCCL_COLLNET_ENABLE HCCL_OP_EXPANSION_MODE HCCL_BUFFSIZE
        ASCEND_RT_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES NVIDIA_TF32_OVERRIDE CUBLAS_WORKSPACE_CONFIG
        NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN NVTE_APPLY_QK_LAYER_SCALING
        INF_NAN_MODE_ENABLE ATB_MATMUL_SHUFFLE_K_ENABLE ATB_LLM_LCOC_ENABLE VLLM_ASCEND_ENABLE_NZ
        VLLM_ATTENTION_BACKEND MS_ASCEND_CHECK_OVERFLOW_MODE MS_ENABLE_LCCL ACCELERATE_MIXED_PRECISION PYTHONHASHSEED
        OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR ATEN_CPU_CAPABILITY ONEDNN_DEFAULT_FPMATH_MODE WORLD_SIZE
        """.split()
    ),
}
COUNTERPARTS = [
    ("HCCL_DETERMINISTIC", "NCCL_DETERMINISTIC"),
    ("HCCL_ALGO", "NCCL_ALGO"),
    ("ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"),
    ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
]
PACKAGES = """
    torch torch-npu mindspore msadapter numpy transformers tokenizers deepspeed megatron megatron-core mindspeed
    datasets peft accelerate apex transformer-engine flash-attn triton vllm vllm-ascend sglang verl
    torchvision torchaudio torchao torchtitan triton-ascend transformer-engine-torch flash-attn-3 flashinfer-python
    xformers liger-kernel bitsandbytes trl diffusers timm sentencepiece tiktoken mindformers mindspeed-llm ms-swift
    llamafactory lightning pytorch-lightning pillow opencv-python scipy
    nvidia-cublas-cu12 nvidia-cudnn-cu12 nvidia-nccl-cu12 nvidia-cublas nvidia-cudnn-cu13 nvidia-nccl-cu13
""".split()
_VERSION = re.compile(r"\d{1,4}(\.\d{1,8}){0,4}(\.?(a|b|rc|post|dev)\d{0,8}){0,3}(\+(cpu|npu|(cu|rocm)[\d.]{1,5}))?")


def numeric_variables(environment: Mapping[str, Any]) -> dict[str, str]:
    return {name: conceal(str(environment[name])) for name in VARIABLES if name in environment}


def installed_packages() -> str:
    versions = {found.metadata["Name"]: found.version for found in reversed(list(distributions()))}
    return "".join(f"{name}={version}\n" for name, version in sorted(versions.items(), key=str) if name)


def read_packages(listing: str) -> dict[str, str]:
    """From `name=version` lines. A label such as a private build's, after the `+`, becomes a digest."""
    versions = {}
    for name, version in re.findall(r"(?m)^([\w.-]+)=+(\S+)", listing):
        public, _, label = version.partition("+")
        if not _VERSION.fullmatch(version):
            version = f"{public}+{digest(label)}" if _VERSION.fullmatch(public) else digest(version)
        versions[name.lower().replace("_", "-")] = version
    return versions
