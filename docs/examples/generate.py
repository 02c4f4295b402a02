"""Answers a prompt with a language model, a token at a time.

python tools/export_decoder.py smollm2
python docs/examples/generate.py smollm2/int4.onnx "What is a compiler?"

It needs the tokenizers package.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import warpfold as wf


def likeliest_tokens(model: wf.Model, prompt: list[int]) -> Iterator[int]:
    """The first run reads the whole prompt, and each later one the token that the last chose."""
    state, new = wf.State(), prompt
    while True:
        mask = np.ones((1, state.length + len(new)), np.int64)
        (logits,) = model.run({"input_ids": np.array([new]), "attention_mask": mask}, state=state)
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a prompt with a language model.")
    parser.add_argument("model", type=Path, help="an ONNX file, with tokenizer.json beside it")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(options.model.with_name("tokenizer.json")))
    chat = f"<|im_start|>user\n{options.prompt}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(chat).ids
    # Each capacity has kernels of its own, so round it to reuse those in the kernel cache.
    capacity = 2048 * ((len(prompt) + options.tokens) // 2048 + 1)
    model = wf.Model(options.model, state=True, capacity=capacity)

    text, times = DecodeStream(skip_special_tokens=True), []
    for _, token in zip(range(options.tokens), likeliest_tokens(model, prompt), strict=False):
        times.append(time.perf_counter())
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
