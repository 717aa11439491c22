"""What every row needs: running client and server, and comparing their figures."""

import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import IO, TypeVar

CHECKOUT = Path(__file__).resolve().parent.parent
MICROSECONDS, MILLIONS_PER_SECOND, GIGABYTES_PER_SECOND = "µs", "M/s", "GB/s"
NANOSECONDS, MEBIBYTES = "ns", "MiB"
SMALLER_IS_BETTER = {NANOSECONDS, MICROSECONDS, "ms", "s", MEBIBYTES, "% of a core"}
TIMEOUT = 120
# A cache line takes longer than this, in nanoseconds, between cores that share no cache.
FAR = 120

# Makes one run and returns its figure.
Measurement = Callable[[], float]


Figures = TypeVar("Figures")


class RunError(Exception):
    """A program under measurement failed."""


def placement() -> str:
    """How the two CPUs lie to each other. A host may move a guest's at any time."""
    if len(os.sched_getaffinity(0)) < 2:
        return "same"
    return "far" if float(output(compiled("distance.c", "-pthread"))) > FAR else "near"


def by_placement(one_round: Callable[[int], Figures], repeats: int) -> dict[str, list[Figures]]:
    """Run rounds, and sort them by placement.

    One in which the cores have moved is made up for, and counts only if no other does.
    """
    steady: dict[str, list[Figures]] = {}
    moved = []
    for number in range(2 * repeats):
        before, figures = placement(), one_round(number)
        (steady.setdefault(before, []) if placement() == before else moved).append(figures)
        if sum(map(len, steady.values())) == repeats:
            break
    return dict(sorted(steady.items(), reverse=True)) or {"moving": moved}


@dataclass
class Row:
    name: str
    work: str
    unit: str
    ours: Measurement
    # The peer at each of its settings, by label. The best in each round counts.
    peers: dict[str, Measurement]
    # Ratios to the peer; or, in a row that has none, figures in its unit.
    floor: float | None = None
    goal: float | None = None

    def alone(self, repeats: int) -> float:
        return median(self.ours() for _ in range(repeats))

    def compare(self, repeats: int) -> tuple[float, str, float]:
        """Return our figure, and the peer's label and figure, in the round of median ratio.

        The runs of a round follow each other at once, so they mostly meet the same machine.
        """
        best = min if self.unit in SMALLER_IS_BETTER else max

        def one_round() -> tuple[float, str, float]:
            ours = self.ours()
            peer, label = best((run(), label) for label, run in self.peers.items())
            return ours, label, peer

        rounds = sorted((one_round() for _ in range(repeats)), key=lambda row: row[0] / row[2])
        return rounds[repeats // 2]

    def reaches(self, figure: float, target: float) -> bool:
        return figure <= target if self.unit in SMALLER_IS_BETTER else figure >= target

    def judge(self, figure: float, suffix: str) -> list[str]:
        """The cells for the floor, the goal, and which of them the figure reaches."""
        cells, verdict = [], "" if self.floor is None else "neither"
        for name, target in ("floor", self.floor), ("goal", self.goal):
            bound = "≤" if self.unit in SMALLER_IS_BETTER else "≥"
            cells.append("" if target is None else f"{bound} {target:g}{suffix}")
            if target is not None and self.reaches(figure, target):
                verdict = name
        return [*cells, verdict]

    def report(self, repeats: int, alone: bool) -> str:
        if alone or not self.peers:
            ours = self.alone(repeats)
            targets = ["", "", ""] if self.peers else self.judge(ours, f" {self.unit}")
            return table_line([self.work, f"{ours:.4g} {self.unit}", "", "", *targets])
        ours, label, peer = self.compare(repeats)
        ratio = ours / peer
        cells = [self.work, f"{ours:.3g} {self.unit}", f"{peer:.3g} ({label})", f"{ratio:.2f}x"]
        return table_line([*cells, *self.judge(ratio, "x")])

    def report_against(self, repeats: int, other: Path) -> str:
        """For each placement: each build's median figure, and the median of the rounds' ratios."""
        builds = [os.environ["SOFTHCA"], str(other.resolve())]

        def one_round(number: int) -> list[float]:
            figures = [0.0, 0.0]
            # Going first may help or harm, so the two take turns.
            for side in number % 2, 1 - number % 2:
                os.environ["SOFTHCA"] = builds[side]
                figures[side] = self.ours()
            os.environ["SOFTHCA"] = builds[0]
            return figures

        def line(cores: str, rounds: list[list[float]]) -> str:
            sides = (f"{median(side):.4g} {self.unit}" for side in zip(*rounds, strict=True))
            ratios = [ours / theirs for ours, theirs in rounds if theirs]
            ratio = f"{median(ratios):.2f}x" if ratios else ""
            better = "lower" if self.unit in SMALLER_IS_BETTER else "higher"
            return table_line([self.work, f"{cores} ({len(rounds)})", *sides, ratio, better])

        return "\n".join(line(*found) for found in by_placement(one_round, repeats).items())


def table_line(cells: list[str]) -> str:
    return "".join(f"| {cell} " if cell else "| " for cell in cells) + "|"


def prepare(softhca: Path | None) -> None:
    """Install the peers, and name the tools in $SOFTHCA and $SOFTHCA_CONDA."""
    tools = subprocess.check_output([CHECKOUT / "scripts/setup"], text=True).strip()
    if softhca is None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=CHECKOUT, check=True)
        softhca = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/softhca"
    os.environ["SOFTHCA"] = str(softhca.resolve())
    os.environ["SOFTHCA_FABRIC"] = f"benchmark-{os.getpid()}"
    os.environ.setdefault("SOFTHCA_CONDA", f"{tools}/conda")


def pinned(end: int) -> str:
    """The prefix that gives end 0 or end 1 a CPU of its own."""
    cpus = sorted(os.sched_getaffinity(0))
    return f"taskset -c {cpus[end % len(cpus)]}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Running:
    line: str
    process: subprocess.Popen[bytes]
    log: IO[str]

    def output(self) -> str:
        """Wait for success, and return what was printed."""
        try:
            status: int | str = self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            status = "a timeout"
        self.log.seek(0)
        if status != 0:
            raise RunError(f"{self.line}\nended with {status}:\n{self.log.read()}")
        return self.log.read()

    def wait_for_listener(self, port: int) -> None:
        while self.process.poll() is None:
            tables = Path(f"/proc/{self.process.pid}/net").glob("tcp*")
            sockets = (line.split() for table in tables for line in table.read_text().splitlines())
            if any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets):
                return
            time.sleep(0.005)
        self.output()


@contextmanager
def start(line: str) -> Iterator[Running]:
    """Run one command, in the shell's syntax, until the block ends."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(f"exec {line}", shell=True, stdout=log, stderr=log)
        try:
            yield Running(line, process, log)
        finally:
            process.kill()
            process.wait()


def output(line: str) -> str:
    with start(line) as running:
        return running.output()


def pair(server: str, port: int, client: str) -> str:
    """Run `client` once `server` listens on the TCP port, and return what it printed."""
    with start(server) as serving:
        serving.wait_for_listener(port)
        printed = output(client)
        serving.output()
        return printed


def compiled(source: str, more: str = "") -> str:
    """Build a C file of this directory, and return the program's path for a command line.

    `more` names further sources and libraries.
    """
    path = CHECKOUT / "benchmarks" / source
    program = CHECKOUT / "target/benchmarks" / path.stem
    if not program.exists() or program.stat().st_mtime < path.stat().st_mtime:
        program.parent.mkdir(parents=True, exist_ok=True)
        output(f"cc -O2 -D_GNU_SOURCE {shlex.join(['-o', str(program), str(path)])} {more}")
    return shlex.quote(str(program))
