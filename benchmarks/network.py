"""Two hosts, which are network namespaces joined by a veth pair; and Soft-RoCE in a guest."""

import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from measure import (
    CHECKOUT,
    GIGABYTES_PER_SECOND,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    Measurement,
    Row,
    output,
    start,
)
from programs import Ends, perftest, perftest_figure, ucx

KIB = 2**10
LINK_MTU = 4200
AS_ROOT = "unshare --map-root-user" if os.geteuid() else ""


@contextmanager
def namespace(prefix: str) -> Iterator[tuple[int, str]]:
    """Yield the id of a process in a new namespace, and the words that run a command there."""
    with start(f"{prefix} unshare --net sleep 600") as holder:
        pid = holder.process.pid
        while holder.process.poll() is None and "sleep" not in os.readlink(f"/proc/{pid}/exe"):
            os.sched_yield()
        yield pid, f"nsenter -t {pid} --net {'--user --preserve-credentials' if AS_ROOT else ''}"


def linked(measurement: Callable[[Ends], Measurement]) -> Measurement:
    def run() -> float:
        with namespace(AS_ROOT) as (_, near), namespace(near) as (far_pid, far):
            output(f"{near} ip link add eth0 type veth peer name eth0 netns {far_pid}")
            for number, host in enumerate((near, far), 1):
                output(f"{host} ip address add 192.0.2.{number}/24 dev eth0")
                output(f"{host} ip address add 2001:db8::{number}/64 dev eth0 nodad")
                output(f"{host} ip link set lo up")
                output(f"{host} ip link set eth0 mtu {LINK_MTU} up")
            for host in near, far:
                output(f"{host} sh -c 'until ip link show eth0 | grep \"state UP\"; do :; done'")
            return measurement(Ends("192.0.2.1", near, far, "--netdev eth0"))()

    return run


def wire_row(name: str, work: str, unit: str, lines: tuple[str, str], *targets: float) -> Row:
    ours = linked(lambda ends: perftest(f"{lines[0]} -x 1", unit, ends))
    peer = linked(lambda ends: ucx(f"-t {lines[1]}", unit, "UCX_TLS=tcp", ends))
    return Row(name, work, unit, ours, {f"UCX {lines[1].split()[0]}, tcp": peer}, *targets)


GUEST_TESTS = [
    f"{operation}_{kind}"
    for operation in ("send", "write", "read", "atomic")
    for kind in ("lat", "bw")
]
GUEST_SCRIPT = """
for run in "" "$0 run --"; do
    line="$run ib_$1 -F -x 1 -n $2"
    taskset -c 0 $line >/dev/null &
    until ss -l -t sport 18515 | grep -q LISTEN; do sleep 0.1; done
    taskset -c 1 $line localhost
    wait $!
    echo END
done
"""


@cache
def guest_reports(test: str, repeat: int) -> list[str]:
    """One boot runs the test on Soft-RoCE and then on softhca."""
    count = 5000 if test.endswith("lat") or test == "atomic_bw" else 500
    words = ["bash", "-ec", GUEST_SCRIPT, os.environ["SOFTHCA"], test, str(count)]
    guest = shlex.quote(str(CHECKOUT / "scripts/rxe-guest"))
    return output(f"{AS_ROOT} {guest} --mtu {LINK_MTU} -- {shlex.join(words)}").split("END")


def guest_row(test: str) -> Row:
    rate = MILLIONS_PER_SECOND if test == "atomic_bw" else GIGABYTES_PER_SECOND
    unit, floor, goal = (MICROSECONDS, 0.5, 0.1) if test.endswith("lat") else (rate, 2, 10)

    def side(index: int) -> Measurement:
        repeats = itertools.count()
        return lambda: perftest_figure(guest_reports(test, next(repeats))[index], unit)

    name, work = f"guest-{test.replace('_', '-')}", f"`ib_{test}` in an emulated guest"
    return Row(name, work, unit, side(1), {"Soft-RoCE": side(0)}, floor, goal)


ROWS = [
    wire_row(
        "wire-latency",
        "Wire send latency, 8 B",
        MICROSECONDS,
        ("ib_send_lat -s 8 -n 30000", "tag_lat -s 8 -n 30000 -w 3000"),
        2,
        1,
    ),
    wire_row(
        "wire-write",
        "Wire write, 64 KiB",
        GIGABYTES_PER_SECOND,
        (f"ib_write_bw -s {64 * KIB} -n 40000 -N", f"ucp_put_bw -s {64 * KIB} -n 40000 -w 2000"),
        1,
        2,
    ),
    wire_row(
        "wire-read",
        "Wire read, 64 KiB",
        GIGABYTES_PER_SECOND,
        (f"ib_read_bw -s {64 * KIB} -n 40000 -N", f"ucp_get -s {64 * KIB} -n 10000 -w 1000"),
        2,
        5,
    ),
    wire_row(
        "wire-rate",
        "Wire write rate, 8 B",
        MILLIONS_PER_SECOND,
        ("ib_write_bw -s 8 -n 1000000 -N", "ucp_put_bw -s 8 -n 100000 -w 10000"),
        4,
        20,
    ),
    *map(guest_row, GUEST_TESTS),
]
