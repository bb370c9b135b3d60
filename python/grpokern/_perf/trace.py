"""torch.profiler's events as spans of time, and the spans of a graph replay matched to the engine's ops."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile


class Span(NamedTuple):
    start: float  # seconds
    end: float
    name: str
    launch: int = 0  # the host call that queued it; a graph replay's kernels share one


class Launch(NamedTuple):
    """What the engine's observer heard of a kernel. A library's call has no registers, and may be several kernels."""

    op: str
    kernel: str
    registers: int | None = None
    local_bytes: int | None = None


def trace(work: Callable[[], object], device: torch.device, ranges: bool = False) -> tuple[list[Span], list[Span]]:
    """The GPU's kernels and copies during `work` by their starts, and if asked, the host's record_function ranges."""
    return _trace(work, device, [ProfilerActivity.CUDA, *[ProfilerActivity.CPU] * ranges], only_ranges=True)


def trace_all(work: Callable[[], object], device: torch.device) -> tuple[list[Span], list[Span]]:
    """As `trace`, with the host's ranges, ops and calls into CUDA. It also runs on a CPU."""
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports the lack of a GPU as an error
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    return _trace(work, device, activities, only_ranges=False)


def _trace(
    work: Callable[[], object], device: torch.device, activities: list[ProfilerActivity], only_ranges: bool
) -> tuple[list[Span], list[Span]]:
    profiler: Any = profile(activities=activities)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profiler:
            work()
            torch.get_device_module(device).synchronize(device)
    # The raw events: profiler.events() builds a tree, which takes minutes for a rollout's kernels.
    results = profiler.profiler.kineto_results
    zero = results.trace_start_ns()
    on_device: list[Span] = []
    on_host: list[Span] = []
    for event in results.events():
        kernel, marked = event.device_type().name == "CUDA", event.is_user_annotation()
        if kernel != marked or not (kernel or only_ranges):
            start, end = (event.start_ns() - zero) / 1e9, (event.end_ns() - zero) / 1e9
            (on_device if kernel else on_host).append(Span(start, end, event.name(), event.correlation_id()))
    return sorted(on_device), on_host


def busy_seconds(spans: Iterable[Span], start: float, end: float) -> float:
    """The length of the union of sorted spans, between two times."""
    busy, reached = 0.0, start
    for span in spans:
        since, until = max(span.start, reached), min(span.end, end)
        if until > since:
            busy += until - since
            reached = until
    return busy


def replays(spans: Sequence[Span], launches: Sequence[Launch]) -> Iterator[list[tuple[Launch, Span]]]:
    """Each replay of the graph that `launches` describes. One whose events the profiler dropped is left out."""
    groups = defaultdict(list)
    for span in spans:
        groups[span.launch].append(span)
    for group in groups.values():
        if len(group) >= len(launches) and (matched := _match(deque(group), launches)):
            yield matched


def _match(spans: deque[Span], launches: Sequence[Launch]) -> list[tuple[Launch, Span]] | None:
    matched = []
    for launch, following in zip(launches, [*launches[1:], None], strict=True):
        library = launch.registers is None
        while spans and spans[0].name.startswith("Mem"):  # a memset or copy for the kernel that follows
            matched.append((launch, spans.popleft()))
        if not spans or is_ours(spans[0]) == library:
            return None
        matched.append((launch, spans.popleft()))
        # Between two calls of cuBLAS, only the name tells a split product's sum from the next product.
        alone = following is None or following.registers is not None
        while library and spans and not is_ours(spans[0]) and (alone or "reduce" in spans[0].name.lower()):
            matched.append((launch, spans.popleft()))
    return None if spans else matched


def is_ours(span: Span) -> bool:
    return "gk::" in span.name


def charges(replay: Sequence[tuple[Launch, Span]]) -> Iterator[tuple[Launch, float]]:
    """A kernel may start early and wait, so each is charged the time from its predecessor's end to its own."""
    reached = replay[0][1].start
    for launch, span in replay:
        yield launch, max(0.0, span.end - reached)
        reached = max(reached, span.end)
