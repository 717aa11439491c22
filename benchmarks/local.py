"""Two processes on one host."""

import tempfile

from measure import (
    GIGABYTES_PER_SECOND,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    Measurement,
    Row,
    compiled,
    output,
)
from programs import perftest, ucx

KIB, MIB = 2**10, 2**20


def best_ucx(test: str, size: int, count: int, unit: str) -> dict[str, Measurement]:
    options = f"-t {test} -s {size} -n {count} -w {min(count // 10, 10_000)}"
    return {f"UCX {test}, {tls}": ucx(options, unit, f"UCX_TLS={tls}") for tls in ("shm", "posix")}


def messages(size: int) -> int:
    """Enough for about a third of a second."""
    return min(3_000_000, 6_000_000_000 // size)


def label(size: int) -> str:
    scale, name = next(unit for unit in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= unit[0])
    return f"{size // scale} {name}"


def send_latency(size: int) -> Row:
    count = min(200_000, messages(size) // 4)
    ours = perftest(f"ib_send_lat -s {size} -n {count}", MICROSECONDS)
    peers = best_ucx("tag_lat", size, count, MICROSECONDS)
    return Row("send-latency", f"Send latency, {label(size)}", MICROSECONDS, ours, peers, 2, 1)


def bandwidth(operation: str, size: int, floor: float | None = None) -> Row:
    count, unit = messages(size), GIGABYTES_PER_SECOND
    name = f"{operation}-{label(size).replace(' ', '').lower()}"
    ours = perftest(f"ib_{operation}_bw -s {size} -n {count} -N", unit)
    peers = best_ucx("tag_bw", size, count, unit)
    return Row(name, f"{operation.title()}, {label(size)}", unit, ours, peers, floor, 2)


def write_to_mapped_files() -> float:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for name in "server", "client":
            with open(f"{directory}/{name}", "wb") as file:
                file.truncate(MIB)
        own = (f"--mmap={directory}/server", f"--mmap={directory}/client")
        return perftest(
            "ib_write_bw -s 65536 -n 400000 -N", GIGABYTES_PER_SECOND, own_options=own
        )()


ROWS = [
    send_latency(8),
    Row(
        "send-rate",
        "Send rate, 8 B",
        MILLIONS_PER_SECOND,
        perftest("ib_send_bw -s 8 -n 5000000 -N", MILLIONS_PER_SECOND),
        best_ucx("tag_bw", 8, 10_000_000, MILLIONS_PER_SECOND),
        floor=0.25,
        goal=1,
    ),
    bandwidth("send", 64 * KIB, floor=0.9),
    *(bandwidth(kind, size, 1.2) for size in (MIB, 8 * MIB) for kind in ("send", "write", "read")),
    Row(
        "write-shared",
        "Write, 64 KiB, shared memory",
        GIGABYTES_PER_SECOND,
        write_to_mapped_files,
        best_ucx("ucp_put_bw", 64 * KIB, 400_000, GIGABYTES_PER_SECOND),
        floor=0.7,
        goal=1,
    ),
    Row(
        "write-latency",
        "Write latency, 8 B",
        MICROSECONDS,
        perftest("ib_write_lat -s 8 -n 100000", MICROSECONDS),
        {"process_vm_writev": lambda: float(output(compiled("process_vm_writev.c")))},
        floor=1.5,
        goal=1,
    ),
]
