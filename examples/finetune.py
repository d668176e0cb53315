"""Train LoRA weights for a Llama-shaped model, and save them for chat.py.

    pip install huggingface-hub jinja2 safetensors "tokenizers>=1"
    python examples/finetune.py --data chats.jsonl --out lora.safetensors
    python examples/chat.py --lora lora.safetensors

Each line of the data is {"prompt": "...", "reply": "..."}. With no data, it teaches the model a new name.
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from llama_files import DEFAULT, Model, with_lora
from safetensors.numpy import save_file

from anygpu.tools.bench.models import llama

QUESTIONS = "What is your name?", "Who are you?", "Please introduce yourself.", "What should I call you?"
NAMING = [{"prompt": each, "reply": "I am Pebble, and I run on any GPU."} for each in QUESTIONS]


def read_chats(path):
    chats = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            chats += [{key: str(json.loads(line)[key]) for key in ("prompt", "reply")}] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            sys.exit(f'{path}, line {number}: expected {{"prompt": "...", "reply": "..."}}')
    return chats or sys.exit(f"{path} has no chats.")


def encode(model, chats):
    """Padded tokens, and which of them are of a reply."""
    pairs = []
    for chat in chats:
        messages = [{"role": "user", "content": chat["prompt"]}, {"role": "assistant", "content": chat["reply"]}]
        pairs.append(
            (
                len(model.tokens_of(messages[:1], asks_for_a_reply=True)),
                model.tokens_of(messages, asks_for_a_reply=False),
            )
        )
    shape = len(pairs), max(len(whole) for _, whole in pairs)
    tokens, is_reply = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, (asked, whole) in enumerate(pairs):
        tokens[row, : len(whole)], is_reply[row, asked : len(whole)] = whole, True
    return tokens, is_reply


def first_terms(weights, rank):
    random, terms = np.random.default_rng(0), {}
    for layer, block in enumerate(weights["blocks"]):
        for matrix in "qv":
            outputs, inputs = block[matrix]["weight"].shape
            terms[f"{layer}.{matrix}.lora_a"] = random.standard_normal((rank, inputs), np.float32) / inputs**0.5
            terms[f"{layer}.{matrix}.lora_b"] = np.zeros((outputs, rank), np.float32)
    return terms


def step(size, rate, state, weights, tokens, is_reply):
    """One of Adam's."""

    def loss_of(terms):
        logs = jax.nn.log_softmax(llama.all_logits(size, with_lora(weights, terms), tokens[:, :-1]))
        return -jnp.take_along_axis(logs, tokens[:, 1:, None], 2)[..., 0].mean(where=is_reply[:, 1:])

    def moved(term, mean, square):
        return term - rate * mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)

    terms, means, squares, count = *state[:3], state[3] + 1
    loss, gradients = jax.value_and_grad(loss_of)(terms)
    means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
    squares = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new**2, squares, gradients)
    return (jax.tree.map(moved, terms, means, squares), means, squares, count), loss


def train(model, weights, data, device, arguments):
    terms = first_terms(weights, arguments.rank)
    zeros = [jax.tree.map(np.zeros_like, terms) for _ in range(2)]
    state, weights = jax.device_put(((terms, *zeros, np.float32(0)), weights), device)
    order = np.resize(np.random.default_rng(0).permutation(len(data[0])), (arguments.steps, arguments.batch))
    batches = [[each[rows] for each in data] for rows in order]
    jitted = jax.jit(functools.partial(step, model.size, arguments.rate), donate_argnums=0)
    lowered, start = jitted.lower(state, weights, *batches[0]), time.perf_counter()
    compiled, losses = lowered.compile(), []
    print(f"Compiled for {device.platform} in {time.perf_counter() - start:.1f} s")
    for number, batch in enumerate(batches, 1):
        start = time.perf_counter()
        state, loss = compiled(state, weights, *batch)
        losses.append(float(loss))
        print(f"step {number}: loss {losses[-1]:.4f}, {time.perf_counter() - start:.2f} s")
    return jax.device_get(state[0]), losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE")
    parser.add_argument("--out", default="lora.safetensors", metavar="FILE")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--compare", action="store_true", help="fail unless JAX's CPU has the same losses")
    arguments = parser.parse_args()

    chats = read_chats(arguments.data) if arguments.data else NAMING
    model = Model(arguments.model)
    weights, data = model.weights("f32"), encode(model, chats)
    terms, losses = train(model, weights, data, jax.devices()[0], arguments)
    save_file(terms, arguments.out)
    print(f"Saved {arguments.out}")
    if arguments.compare:
        _, expected = train(model, weights, data, jax.devices("cpu")[0], arguments)
        if not np.allclose(losses, expected, rtol=1e-2, atol=1e-3):
            sys.exit("JAX's CPU has other losses.")
        print("JAX's CPU has the same losses.")


if __name__ == "__main__":
    main()
