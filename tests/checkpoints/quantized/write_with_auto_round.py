"""Usage: MODEL TOKENIZER FOLDER CASES. It runs apart, since importing auto_round patches transformers."""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(source, tokenizer, root, cases):
    for name, (layout, options) in json.loads(cases).items():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        model.config.save_pretrained(plain := Path(root, f"{name} plain"))
        tool = AutoRound(
            model,
            AutoTokenizer.from_pretrained(tokenizer),
            iters=0,  # with the next, plain rounding, which needs no data
            disable_opt_rtn=True,
            device_map="cpu",
            enable_torch_compile=False,
            low_cpu_mem_usage=False,
            **options,
        )
        rounded, _ = tool.quantize()
        save_file(dict(rounded.named_parameters()), plain / "model.safetensors", {"format": "pt"})
        tool.save_quantized(str(Path(root, name)), format=layout)


if __name__ == "__main__":
    main(*sys.argv[1:])
