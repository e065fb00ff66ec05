"""Let vLLM sample from the model in the folder that is the first argument, and save the texts."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(sys.argv[1], enforce_eager=True, logprobs_mode="processed_logprobs", skip_tokenizer_init=True)
    prompts = [{"prompt_token_ids": [1, 17, 42, 5, 99, 23]}, {"prompt_token_ids": [1, 80, 33, 61]}]
    outputs = engine.generate(prompts, SamplingParams(n=2, temperature=0.7, max_tokens=4, logprobs=0))
    texts = [[*output.prompt_token_ids, *sample.token_ids] for output in outputs for sample in output.outputs]
    Path("texts.json").write_text(json.dumps(texts))
