"""Gives each moment of a traced update to an op.

The observer leaves a numbered mark in the host's trace for all that it hears. A kernel belongs to the last mark before
the host's call that launched it, and the kernels found after each mark must be the ones announced there.
"""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from grpokern._perf.trace import Launch, Span, busy_seconds, is_ours

MARK, WHOLE = "grpokern.mark ", "grpokern.passes"
HEAD, HEAD_BACKWARD, REST = "head", "head backward", "the rest"
HEAD_OPS = {"grpokern::head_forward": HEAD, "grpokern::head_backward": HEAD_BACKWARD}
OUTSIDE = Launch(REST, "")  # an empty kernel means that none was announced

_TRANSFERS = ("Memcpy HtoD", "Memcpy DtoH")
_CLUTTER = re.compile(r"^void |\(anonymous namespace\)::|\w+::")
_NAME_LENGTH = 48

Timeline = list[tuple[float, Launch]]  # from each time on, what the host is doing


class Mismatch(Exception):
    """The trace is not what the observer heard."""


def timeline(host: Sequence[Span], heard: Sequence[Launch]) -> Timeline:
    marks = sorted(span for span in host if span.name.startswith(MARK))
    if [span.name for span in marks] != [f"{MARK}{number}" for number in range(len(heard))]:
        raise Mismatch(f"the trace has {len(marks)} marks for the {len(heard)} events of the layers, or another order")
    changes = [(span.start, launch) for span, launch in zip(marks, heard, strict=True)]
    reached = -math.inf
    for span in sorted(span for span in host if span.name in HEAD_OPS):
        if span.start >= reached:  # the dispatcher may record a call again inside itself
            changes += (span.start, Launch(HEAD_OPS[span.name], "")), (span.end, OUTSIDE)
            reached = span.end
    return [(-math.inf, OUTSIDE), *sorted(changes, key=lambda change: change[0])]


def host_charges(changes: Timeline, whole: Span) -> Iterator[tuple[Launch, float]]:
    """On a CPU, an op lasts until the next begins."""
    for (start, launch), (end, _) in pairwise([*changes, (whole.end, OUTSIDE)]):
        yield launch, end - max(start, whole.start)


def device_charges(changes: Timeline, host: Sequence[Span], spans: Sequence[Span]) -> list[tuple[Launch, float]]:
    """One for each of the GPU's sorted spans. They add up to its busy time."""
    if not spans:
        raise Mismatch("the trace has no kernels")
    # torch's own ops are numbered too, in another series.
    called = {span.launch: span.start for span in host if span.name.startswith("cu") and "::" not in span.name}
    times = [time for time, _ in changes]
    work = [span for span in spans if not span.name.startswith(_TRANSFERS)]
    found: dict[int, list[Span]] = defaultdict(list)
    charges, reached = [], -math.inf
    for span in work:
        if span.launch not in called:
            raise Mismatch(f"the trace lacks the call that launched {_short(span.name)}")
        place = bisect.bisect_right(times, called[span.launch]) - 1
        launch, is_kernel = changes[place][1], not span.name.startswith("Mem")
        if is_kernel:
            found[place].append(span)
        if not (is_kernel and launch.kernel):
            launch = Launch(launch.op, _short(span.name))
        charges.append((launch, max(0.0, span.end - max(span.start, reached))))  # it may start early and wait
        reached = max(reached, span.end)
    for place, (_, launch) in enumerate(changes):
        _check(launch, found[place])

    # Copies between host and GPU may run beside kernels, and cost only the time that those don't cover.
    if count := len(spans) - len(work):
        bare = busy_seconds(spans, -math.inf, math.inf) - sum(seconds for _, seconds in charges)
        charges += [(Launch(REST, "copies between host and GPU"), max(0.0, bare) / count)] * count
    return charges


def _check(launch: Launch, kernels: list[Span]) -> None:
    ours = [is_ours(span) for span in kernels]
    if not launch.kernel:
        fits = not kernels or launch.op in (REST, HEAD, HEAD_BACKWARD)
    else:
        fits = bool(ours) and not any(ours) if launch.registers is None else ours == [True]
    if not fits:
        names = ", ".join(_short(span.name) for span in kernels) or "none"
        raise Mismatch(f"{launch.op} announced {launch.kernel or 'no kernel'}, and the trace has {names}")


def _short(name: str) -> str:
    return _CLUTTER.sub("", name)[:_NAME_LENGTH]
