"""torch.compile with Warpfold beside Inductor: inference, a training step and a cold compile.

Run as a program, it prints the seconds of one case's first call, for one back end.
"""

import copy
import functools
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .. import timing
from ..native import import_warpfold
from ..report import Report
from ..timing import Call

OURS, INDUCTOR, FROZEN, EAGER = "Warpfold", "Inductor", "frozen", "eager"
# Freezing lets Inductor fold and pack the weights too, though it then misses changes to them.
SETTINGS: dict[str, dict[str, Any]] = {
    OURS: {"backend": "warpfold"},
    INDUCTOR: {"backend": "inductor"},
    FROZEN: {"backend": "inductor", "options": {"freezing": True}},
}
TRAINING = "training"
TOLERANCE = 1e-3  # Of the largest output.
TOKENS = 128

Case = tuple[Any, Any]  # A module and its input.


def resnet() -> Case:
    import torchvision

    return torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)


def transformer(name: str, config: str, batch: int = 1, **sizes: Any) -> Case:
    """With random weights, and the configuration's own sizes unless others are given."""
    import transformers

    chosen = getattr(transformers, config)(**sizes, use_cache=False)
    model = getattr(transformers, name)(chosen)
    if hasattr(chosen, "image_size"):
        return model, torch.randn(batch, 3, chosen.image_size, chosen.image_size)
    return model, torch.randint(chosen.vocab_size, (batch, TOKENS))


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-50": resnet,
    "ViT": lambda: transformer("ViTForImageClassification", "ViTConfig"),
    "BERT": lambda: transformer("BertModel", "BertConfig"),
    "GPT-2": lambda: transformer("GPT2LMHeadModel", "GPT2Config"),
    "Llama": lambda: transformer(
        "LlamaForCausalLM",
        "LlamaConfig",
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
    ),
    TRAINING: lambda: transformer(
        "GPT2LMHeadModel",
        "GPT2Config",
        batch=8,
        n_embd=256,
        n_layer=4,
        n_head=4,
        vocab_size=4096,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    ),
}


def back_end() -> Any:
    """Importing it registers it."""
    return importlib.import_module(".torch", import_warpfold().__name__)


def made(name: str, device: str) -> Case:
    torch.manual_seed(0)
    model, x = CASES[name]()
    return model.train(name == TRAINING).to(device), x.to(device)


def first_result(model: Any, x: Any) -> Any:
    results = model(x)
    return results if torch.is_tensor(results) else results[0]


def next_token_loss(model: Any, text: Any) -> Any:
    logits = model(text).logits[:, :-1]
    return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def call_of(name: str, case: Case, candidate: str) -> Call:
    """It has a module of its own, and gives a tensor that shows whether it is right."""
    model, x = copy.deepcopy(case[0]), case[1]
    function = next_token_loss if name == TRAINING else first_result
    if candidate == OURS:
        back_end()
    if candidate != EAGER:
        function = torch.compile(function, fullgraph=True, dynamic=False, **SETTINGS[candidate])
    if name != TRAINING:
        return functools.partial(torch.no_grad()(function), model, x)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        function(model, x).backward()
        optimizer.step()
        return model.transformer.wte.weight.grad

    return step


def checked_calls(report: Report, name: str, case: Case, peers: list[str]) -> dict[str, Call]:
    """Ours and the peers, each of which has given eager mode's answer."""
    torch.compiler.reset()
    expected: Any = call_of(name, case, EAGER)()
    calls = {candidate: call_of(name, case, candidate) for candidate in (OURS, *peers)}
    for candidate, call in calls.items():
        # The option alone comes too late for Dynamo, which must leave the weights in the graph.
        with torch._inductor.config.patch(freezing=candidate == FROZEN):
            error = float((call() - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCE:
            raise RuntimeError(f"{candidate} is off by {error:.1e} of the largest output of {name}")
    if left := back_end().report().left_to_pytorch:
        report.fail(f"{name} left {', '.join(left)} to PyTorch")
    return calls


def cold_seconds(name: str, candidate: str, device: str, caches: str) -> float:
    """In a new process with empty caches. Neither imports nor making the module are timed."""
    folders = {
        variable: os.path.join(caches, variable)
        for variable in ("WARPFOLD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    command = [sys.executable, "-m", __name__, name, candidate, device]
    done = subprocess.run(
        command, env=os.environ | folders, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"{candidate} failed to compile {name}: {done.stderr[-2000:]}")
    return float(done.stdout.split()[-1])


def cold_compiles(report: Report, names: list[str], device: str) -> None:
    table = report.table("seconds to the first result", [OURS, INDUCTOR, "ratio"])
    ratios = []
    for name in names:
        seconds = {}
        for candidate in (OURS, INDUCTOR):
            with tempfile.TemporaryDirectory() as caches:
                seconds[candidate] = cold_seconds(name, candidate, device, caches)
        ratios.append(seconds[OURS] / seconds[INDUCTOR])
        report.add("torch_compile_cold", {"case": name, "device": device, "seconds": seconds})
        table.row(name, [*(f"{value:.1f}" for value in seconds.values()), f"{ratios[-1]:.2f}"])
    report.bar("the worst cold compile, over Inductor's", max(ratios), 0.5, at_most=True)


def speeds(report: Report, names: list[str], device: str, where: str, rounds: int) -> None:
    turn = timing.cpu_seconds
    if device == "cuda":
        from ..gpu import gpu_seconds as turn
    columns = [OURS, INDUCTOR, FROZEN, EAGER]
    table = report.table(f"ms {where}", [*columns, "speedup"], on_page=True)
    speedups = {}
    for name in names:
        peers = [INDUCTOR] if name == TRAINING else [INDUCTOR, FROZEN]
        times = timing.interleave(
            checked_calls(report, name, made(name, device), [*peers, EAGER]), rounds, turn
        )
        speedups[name] = timing.speedup(times, OURS, peers)
        medians = {each: 1e3 * statistics.median(values) for each, values in times.items()}
        row = {"case": name, "where": where, "median_ms": medians, "speedup": speedups[name]}
        report.add("torch_compile", row)
        cells = [f"{medians[each]:.1f}" if each in medians else "-" for each in columns]
        table.row(name, [*cells, f"{speedups[name]:.2f}"])
    if TRAINING in speedups:
        report.bar(f"a training step {where}, over Inductor", speedups.pop(TRAINING), 1)
    if speedups:
        mean = statistics.geometric_mean(speedups.values())
        report.bar(f"inference {where}, geometric mean over Inductor", mean, 1.2)
        report.bar(f"inference {where}, the least over Inductor", min(speedups.values()), 1)


def chosen(report: Report, only: str) -> list[str]:
    import transformers

    versions = {"PyTorch": torch.__version__, "Transformers": transformers.__version__}
    report.describe("versions", versions)
    return [name for name in CASES if re.search(only, name)]


def run(report: Report, only: str, thread_counts: list[int], rounds: int) -> None:
    if not (names := chosen(report, only)):
        return
    cold_compiles(report, names, "cpu")
    for threads in thread_counts:
        torch.set_num_threads(threads)
        speeds(report, names, "cpu", f"on {threads} thread{'s' * (threads > 1)}", rounds)


def run_on_gpu(report: Report, only: str, rounds: int, rehearse: bool) -> None:
    """A rehearsal compares our answers with eager mode's on the CPU, and times nothing."""
    names = chosen(report, only)
    if rehearse:
        for name in names:
            agree = list(checked_calls(report, name, made(name, "cpu"), []))
            report.add("rehearsal", {"case": name, "agree": agree})
    elif names:
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU. --rehearse needs none")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        speeds(report, names, "cuda", "on the GPU", rounds)
        cold_compiles(report, names, "cuda")


def main(name: str, candidate: str, device: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    call = call_of(name, made(name, device), candidate)
    start = time.perf_counter()
    result: Any = call()
    result.cpu()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
