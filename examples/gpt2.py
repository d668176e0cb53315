"""Continue a text with the published GPT-2, greedily and with a KV cache.

    pip install huggingface-hub safetensors "tokenizers>=1"
    JAX_PLATFORMS=anygpu,cpu python examples/gpt2.py "The meaning of life is" --compare

The model is plain JAX: see `anygpu/tools/bench/models/gpt.py`. The first run downloads 550 MB of weights.
"""

import argparse
import functools
import sys
import time

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from anygpu.tools.bench.models import gpt

REPOSITORY = "openai-community/gpt2"


def published_weights():
    arrays = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def dense(name):
        return {"weight": arrays[f"{name}.weight"], "bias": arrays[f"{name}.bias"]}

    def norm(name):
        return {"scale": arrays[f"{name}.weight"], "offset": arrays[f"{name}.bias"]}

    blocks = [
        {
            "attention_norm": norm(f"h.{layer}.ln_1"),
            "qkv": dense(f"h.{layer}.attn.c_attn"),
            "attention_out": dense(f"h.{layer}.attn.c_proj"),
            "mlp_norm": norm(f"h.{layer}.ln_2"),
            "mlp_in": dense(f"h.{layer}.mlp.c_fc"),
            "mlp_out": dense(f"h.{layer}.mlp.c_proj"),
        }
        for layer in range(gpt.GPT2.layers)
    ]
    embeddings = {"tokens": arrays["wte.weight"], "positions": arrays["wpe.weight"]}
    return {**embeddings, "blocks": blocks, "final_norm": norm("ln_f")}


# Donating the cache lets each step update it in place.
@functools.partial(jax.jit, donate_argnums=1)
def next_token(weights, cache, tokens, start):
    cache, logits = gpt.decode(gpt.GPT2, weights, cache, tokens, start)
    return cache, logits.argmax(keepdims=True)


def generate(weights, prompt, count, device):
    """The `count` tokens that follow the prompt's."""
    empty = np.zeros(gpt.cache_shape(gpt.GPT2, len(prompt) + count), np.float32)
    cache = [(empty.copy(), empty.copy()) for _ in range(gpt.GPT2.layers)]
    weights, cache, tokens = jax.device_put((weights, cache, np.int32(prompt)), device)
    generated, times, start = [], [], 0
    for _ in range(count):
        began = time.perf_counter()
        cache, tokens = next_token(weights, cache, tokens, start)
        generated.append(tokens.item())
        times.append(time.perf_counter() - began)
        start = len(prompt) + len(generated) - 1
    # The first step reads the prompt, and the first two compile.
    print(f"{device.platform}: {np.median(times[2:] or times) * 1e3:.1f} ms per token", file=sys.stderr)
    return generated


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Alan Turing theorized that computers would one day become")
    parser.add_argument("--tokens", type=int, default=40, help="how many tokens to add (default 40)")
    parser.add_argument("--compare", action="store_true", help="fail unless JAX's CPU gives the same tokens")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or not 0 < arguments.tokens <= gpt.GPT2.positions - len(prompt):
        parser.error(f"the prompt and --tokens must each be 1 token or more, and {gpt.GPT2.positions} at most in all")
    devices = [jax.devices()[0]]
    if arguments.compare:
        try:
            devices = [jax.devices("anygpu")[0], jax.devices("cpu")[0]]
        except RuntimeError as error:
            parser.error(f"--compare needs JAX_PLATFORMS=anygpu,cpu. {error}")

    weights = published_weights()
    tokens, *others = (generate(weights, prompt, arguments.tokens, device) for device in devices)
    print(tokenizer.decode(prompt + tokens))
    for expected in others:
        if tokens != expected:
            sys.exit(f"JAX's CPU gives other tokens: {tokenizer.decode(prompt + expected)}")
        print(f"All {len(tokens)} tokens match JAX's CPU.", file=sys.stderr)


if __name__ == "__main__":
    main()
