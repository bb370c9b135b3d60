"""Reruns the tables with their peers and floors, writes them as JSON, and draws the README's plot.

Each table has its own process and time limit, so one that fails loses no other. Tables that are not rerun stay in
the file as they were.
"""

import argparse
import asyncio
import contextlib
import datetime
import json
import os
import shlex
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness import READY, ROW, UNDER_RUNNER, describe
from plot import PLOT, RESULTS, draw

HERE = Path(__file__).parent
TABLES = [
    *["engines", "rollout", "rollout_options", "ragged", "decode_attention", "sampler", "train_step", "scaling"],
    *["update", "update_rates", "training_attention", "trl_step", "logprob_gap", "learning", "rollout_cpu"],
    *["train_memory", "scaling_host", "turns", "shared_prefix", "families", "gsm8k"],
]
KEPT_LINES = 30  # of a table's other output, where it failed or has no rows
DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU')"


class Table:
    process: asyncio.subprocess.Process

    def __init__(self, command: str, limit: float) -> None:
        self.name, *self.flags = shlex.split(command) or [""]
        self.limit, self.status = limit, "ok"
        self.rows: list[dict[str, object]] = []
        self.output: list[str] = []
        self.seconds: list[float] = []

    async def prepare(self) -> None:
        self.process = await asyncio.create_subprocess_exec(
            *[sys.executable, str(HERE / f"{self.name}.py"), *self.flags],
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {UNDER_RUNNER: "1"},
            start_new_session=True,
            limit=1 << 24,  # a progress bar is one long line
        )
        await self._follow()

    async def measure(self) -> None:
        if self.process.returncode is None and self.process.stdin:
            self.process.stdin.write(b"\n")
            await self._follow()

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the compiler's workers too
        await self.process.wait()

    async def _follow(self) -> None:
        """Until the process is ready to measure, ends or runs out of time."""
        assert self.process.stdout is not None
        started = time.perf_counter()
        try:
            async with asyncio.timeout(self.limit):
                async for raw in self.process.stdout:
                    line = raw.decode(errors="replace").rstrip().rpartition("\r")[2]
                    if line == READY:
                        return
                    if line.startswith(ROW):
                        self.rows.append(json.loads(line.removeprefix(ROW)))
                        print(f"{self.name}: {describe(self.rows[-1])}", flush=True)
                    elif line:
                        self.output.append(line)
                if code := await self.process.wait():
                    self.status = f"failed with status {code}"
        except TimeoutError:
            self.status = f"stopped after {self.limit:g} s"
            await self.stop()
        except asyncio.CancelledError:
            self.status = "interrupted"
            raise
        finally:
            self.seconds.append(round(time.perf_counter() - started, 1))

    def result(self) -> dict[str, Any]:
        output = [] if self.status == "ok" and self.rows else self.output[-KEPT_LINES:]
        return {"flags": self.flags, "status": self.status, "rows": self.rows, "output": output}


async def setting() -> dict[str, str]:
    probe = await asyncio.create_subprocess_exec(sys.executable, "-c", DEVICE, stdout=asyncio.subprocess.PIPE)
    device = (await probe.communicate())[0].decode().strip()
    return {"device": device, "date": str(datetime.date.today())} | {x: version(x) for x in ("torch", "transformers")}


async def run(tables: list[Table], results: dict[str, Any], path: Path) -> None:
    this = asyncio.current_task()
    assert this is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)  # as Ctrl-C does
    try:
        shared, _ = await asyncio.gather(setting(), asyncio.gather(*(table.prepare() for table in tables)))
        for table in tables:
            try:
                await table.measure()
            finally:
                results[table.name] = result = shared | table.result()
                path.write_text(json.dumps(results, indent=1) + "\n")
            times = " + ".join(map(str, table.seconds))
            print(*result["output"], f"{table.name}: {table.status} ({times} s)", sep="\n", flush=True)
    finally:
        await asyncio.gather(*(table.stop() for table in tables if hasattr(table, "process")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"tables: {', '.join(TABLES)}")
    parser.add_argument("tables", nargs="*", default=TABLES, help="a name, or a name and its flags in quotes")
    parser.add_argument("--json", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=PLOT)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for a table to prepare, and to measure")
    args = parser.parse_args()
    tables = [Table(command, args.timeout) for command in args.tables]
    names = [table.name for table in tables]
    if len(set(names) & set(TABLES)) < len(names):
        parser.error(f"name each table at most once, from: {', '.join(TABLES)}")

    results = json.loads(args.json.read_text()) if args.json.exists() else {}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(run(tables, results, args.json))
    draw(results, args.plot)
    return int(any(table.status != "ok" for table in tables))


if __name__ == "__main__":
    sys.exit(main())
