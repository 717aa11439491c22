"""What more threads, more peers, more regions and more ranks cost."""

import shlex

from measure import CHECKOUT, MEBIBYTES, MILLIONS_PER_SECOND, NANOSECONDS, Row, compiled, output
from programs import RUN, scale

PRINT_SHMEM = "grep Shmem: /proc/meminfo"


def shared_memory() -> float:
    """What the whole machine has gained, while the ranks are still alive."""
    ranks = compiled(str(CHECKOUT / "crates/softhca/tests/c/ranks.c"), "-pthread -libverbs")
    before = output(PRINT_SHMEM)
    after = output(f"{RUN} {ranks} all-to-all 32 {2**20} {shlex.quote(PRINT_SHMEM)}")
    return (int(after.split()[1]) - int(before.split()[1])) / 2**10


ROWS = [
    Row(
        "two-threads",
        "Two threads, each with its own QPs and CQ",
        MILLIONS_PER_SECOND,
        scale("loop 3000000 2"),
        {"one thread": scale("loop 3000000 1")},
        floor=1.6,
        goal=2,
    ),
    Row(
        "idle-peers",
        "Time of an empty poll with 300 idle peers",
        NANOSECONDS,
        scale("idle 1000000 300"),
        {"with one": scale("idle 1000000 1")},
        floor=2,
        goal=1,
    ),
    Row(
        "unmap",
        "Time to unmap a page between 1,000 regions",
        NANOSECONDS,
        scale("unmap 200000 1000"),
        {"without regions": scale("unmap 200000 0")},
        floor=1.1,
        goal=1,
    ),
    Row(
        "shared-memory",
        "Shared memory after a 1 MiB all-to-all of 32 ranks",
        MEBIBYTES,
        shared_memory,
        {},
        floor=256,
        goal=64,
    ),
]
