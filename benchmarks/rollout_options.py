"""What each option adds to a plain rollout of the gsm8k workload; then memory with short answers, and Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial

import torch
from peft import LoraConfig, get_peft_model

import grpokern
from harness import record, wait_for_turn
from shapes import WORKLOADS, build, rollout_of
from stock import hf_generate
from timing import Peak, best_seconds, wall_seconds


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
    work = WORKLOADS["gsm8k"]
    model = build(work.shape)
    rollout = rollout_of(model, work)
    generate = partial(grpokern.generate, model, n=work.samples, eos_token_id=[], progress=False)
    wait_for_turn()
    record(case="the first call in a process", seconds=wall_seconds(rollout))
    plain = best_seconds(rollout)

    def report(case: str, call: Callable[[], object]) -> None:
        seconds = best_seconds(call)
        record(case=case, ms=1e3 * seconds / work.new_tokens, over_plain=seconds / plain)

    record(case="plain", ms=1e3 * plain / work.new_tokens)
    report("top-p 0.95", partial(rollout, top_p=0.95))
    report("top-k 20, top-p 0.8, penalty 1.1", partial(rollout, top_k=20, top_p=0.8, repetition_penalty=1.1))
    grpokern.patch(model, strict=True)
    report("patched model.generate", partial(hf_generate, model, rollout.args[1], work.samples, work.new_tokens))

    peak, many = Peak(), torch.randint(1000, 100000, (128, work.prompt_length)).tolist()
    out = generate(many, max_new_tokens=8192, eos_token_id=range(0, model.config.vocab_size, 64))
    memory = {"mib_beyond_weights": peak.mib(), "kv_mib": out.stats.kv_cache_bytes >> 20}
    record(case=f"{len(out)} rows, max_new_tokens 8192", mean_length=out.stats.tokens / len(out), **memory)

    record(case="Ctrl-C in decode", seconds=interrupt_seconds(partial(generate, many, max_new_tokens=2048)))
    long = torch.randint(1000, 100000, (32, 30000)).tolist()
    record(case="Ctrl-C in prefill", seconds=interrupt_seconds(partial(generate, long), after=1.0))

    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    report("LoRA, rank 16", rollout)


if __name__ == "__main__":
    main()
