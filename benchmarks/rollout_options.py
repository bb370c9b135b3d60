"""What each option adds to a plain rollout of the gsm8k workload; then memory with short answers, and Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial

import torch
from peft import LoraConfig, get_peft_model

import grpokern
from rollout import WORKLOADS, hf_generate
from shapes import build
from timing import wall_seconds


def interrupt_seconds(work: Callable[[], object], after: float = 0.5) -> float:
    """From SIGINT until the device is idle."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(after, signal.raise_signal, [signal.SIGINT]).start()
    started = time.perf_counter()
    try:
        work()
    except KeyboardInterrupt:
        wall_seconds(lambda: None)
        return time.perf_counter() - started - after
    raise RuntimeError("the work ended before the signal")


def main() -> None:
    shape, prompts, n, p, r = WORKLOADS["gsm8k"]
    model, ids = build(shape), torch.randint(1000, 100000, (prompts, p), device="cuda")
    generate = partial(grpokern.generate, model, n=n, max_new_tokens=r, eos_token_id=[], progress=False)
    rollout = partial(generate, ids.tolist())

    def step_ms(work: Callable[[], object]) -> float:
        return 1e3 * min(wall_seconds(work) for _ in range(4)) / r

    def report(name: str, work: Callable[[], object]) -> None:
        ms = step_ms(work)
        print(f"{name}: {ms:.3f} ms a step, {ms / plain:.3f} of plain", flush=True)

    plain = step_ms(rollout)
    print(f"{torch.cuda.get_device_name()}\nplain: {plain:.3f} ms a step")
    report("top-p 0.95", partial(rollout, top_p=0.95))
    report("top-k 20, top-p 0.8, penalty 1.1", partial(rollout, top_k=20, top_p=0.8, repetition_penalty=1.1))
    report("patched model.generate", partial(hf_generate, grpokern.patch(model, strict=True), ids, n, r))

    weights = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    many = torch.randint(1000, 100000, (128, p)).tolist()
    out = generate(many, max_new_tokens=8192, eos_token_id=range(0, model.config.vocab_size, 64))
    peak = torch.cuda.max_memory_allocated() - weights
    print(f"{len(out)} rows, max_new_tokens 8192, mean length {out.stats.tokens / len(out):.0f}:", end=" ")
    print(f"{peak >> 20} MiB beyond the weights, {out.stats.kv_cache_bytes >> 20} of them KV")

    print(f"Ctrl-C in decode: {interrupt_seconds(partial(generate, many, max_new_tokens=2048)):.3f} s")
    long = torch.randint(1000, 100000, (32, 30000)).tolist()
    print(f"Ctrl-C in prefill: {interrupt_seconds(partial(generate, long), after=1.0):.3f} s")

    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    report("LoRA, rank 16", rollout)


if __name__ == "__main__":
    main()
