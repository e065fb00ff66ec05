"""The environment variables and packages that can change a run's numbers, and keeping secrets out of a pack."""

import os
import re
from collections.abc import Mapping
from importlib.metadata import distributions
from typing import Any

REDACTED = "<redacted>"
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
""".split()

# `pad_token` and `input_key` are settings; `hf_token` and `api_key` are not.
_SECRET = re.compile(
    r"secret|passw(or)?d|credential|(api|access|private|auth|wandb|license)[-_]?key|webhook"
    r"|(^|\.|(hf|hub|auth|api|access|session|bearer|github|gitlab|wandb|swanlab|modelscope)[-_])token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|PASS|PAT|AUTH|AK|SK)(_|$)", re.IGNORECASE)
_IN_TEXT = re.compile(r"(?<=://)[^/\s@]+(?=@)|\b(hf_|sk-|ghp_)[\w-]{20,}")
_SHORTEST_SECRET = 8


def numeric_variables(environment: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(environment[name]) for name in VARIABLES if name in environment}


def installed_packages() -> str:
    versions = {found.metadata["Name"]: found.version for found in reversed(list(distributions()))}
    return "".join(f"{name}={version}\n" for name, version in sorted(versions.items(), key=str) if name)


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET.search(name) or _SECRET_VARIABLE.search(name))


def without_secrets(content: Any) -> Any:
    """JSON data without the values of settings named like secrets, and without any secret of the environment."""
    known = [value for name, value in os.environ.items() if is_secret_variable(name) and len(value) >= _SHORTEST_SECRET]

    def clean(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): clean(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(key, item) for item in value]
        if isinstance(value, bool | float | None) or (isinstance(value, int) and not _SECRET.search(key)):
            return value
        text = REDACTED if value and _SECRET.search(key) else _IN_TEXT.sub(REDACTED, str(value))
        for secret in known:
            text = text.replace(secret, REDACTED)
        return text

    return clean("", content)
