"""Loads a GPT-2 checkpoint into `transformers`, and compares its logits with those of `from_pretrained`.

It uses the GPU where there is one. If your PyTorch is only for the CPU, set BUFFERRY_BACKEND=host.
"""

import argparse
import tempfile
from pathlib import Path

import bufferry
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, GPT2Config


def check(folder: str) -> str:
    manager = bufferry.default_manager()
    device = torch.device("cuda", manager.ordinal) if manager.platform == "cuda" else torch.device("cpu")
    with torch.device("meta"):  # The model gets no memory of its own.
        model = AutoModelForCausalLM.from_config(GPT2Config.from_pretrained(folder)).eval()

    # The output layer is tied to the embedding, so it is not in the file. Older files also have attention masks.
    keys = model.load_state_dict(bufferry.load(folder, like="torch"), assign=True, strict=False)
    assert keys.missing_keys == ["lm_head.weight"] and all(key.endswith("attn.bias") for key in keys.unexpected_keys)
    model.tie_weights()

    # Had PyTorch made copies of the tensors, their memory would be back in the pool.
    size, stats = sum(weight.nbytes for weight in model.parameters()), bufferry.stats()
    assert stats["to_device"]["bytes"] >= size, "the weights did not go through bufferry"
    assert stats["memory"]["in_use"] >= size, "PyTorch has its own copy of the weights"

    reference = AutoModelForCausalLM.from_pretrained(folder).to(device).eval()
    tokens = torch.randint(model.config.vocab_size, (2, 32), device=device)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, reference(tokens).logits), "the logits differ"
    return f"{size / 1e6:.1f} MB of weights on {device}: the logits are those of from_pretrained"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a folder, or a name on Hugging Face")
    source.add_argument("--random", action="store_true", help="make a small model, which needs no network")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.random:
            AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_head=4, n_embd=128)).save_pretrained(folder)
        elif Path(arguments.model).is_dir():
            folder = arguments.model
        else:
            folder = snapshot_download(arguments.model, allow_patterns=["config.json", "model*.safetensors*"])
        print("verified", check(folder))


if __name__ == "__main__":
    main()
