"""Every other interface and size, and small machines. These rows have no peer: they find cliffs."""

import os
import time
from pathlib import Path

from local import KIB, MIB, label
from measure import (
    GIGABYTES_PER_SECOND,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    Measurement,
    Row,
    free_port,
    output,
    pair,
    pinned,
    start,
)
from network import linked
from programs import RUN, Ends, perftest, scale, ucx

GIB = 2**30
# Process ids from another namespace mean nothing, so process_vm_* cannot be used.
APART = "unshare --map-current-user --pid --kill-child"
UNITS = {"lat": MICROSECONDS, "rate": MILLIONS_PER_SECOND, "bw": GIGABYTES_PER_SECOND}


def row(name: str, work: str, unit: str, run: Measurement) -> Row:
    return Row(f"wide-{name}", work, unit, run, {})


def stock(name: str, line: str, note: str = "", ends: Ends | None = None) -> Row:
    """The name ends in the kind of figure."""
    unit = UNITS[name.rsplit("-", 1)[1]]
    return row(name, f"`{line}`{note}", unit, perftest(line, unit, ends or Ends()))


def wire(name: str, line: str, note: str = "", options: str = "") -> Row:
    unit = UNITS[name.rsplit("-", 1)[1]]

    def between(ends: Ends) -> Measurement:
        fabric = f"{ends.fabric} {options}"
        return perftest(line, unit, Ends(ends.address, ends.server, ends.client, fabric))

    return row(name, f"`{line}`, between hosts{note}", unit, linked(between))


def traffic(name: str, work: str, mode: str, size: int, **shape: int) -> Row:
    shape = {"sges": 1, "pool": 4 * size, "threads": 1, "qps": 1} | shape
    count = min(2_000_000, 3 * GIB // size) // shape["threads"]
    arguments = " ".join(map(str, [mode, size, count, *shape.values()]))
    if size < KIB:
        return row(name, work, MILLIONS_PER_SECOND, scale(arguments))
    return row(name, work, GIGABYTES_PER_SECOND, scale(arguments, size / 1e3))


def over_verbs(test: str, size: int, count: int, unit: str) -> Row:
    run = ucx(
        f"-t {test} -s {size} -n {count}",
        unit,
        "UCX_TLS=rc_verbs,ud_verbs",
        Ends(server=RUN, client=RUN),
    )
    return row(f"ucx-{test}-{size}", f"UCX `{test}` over softhca, {label(size)}", unit, run)


def libfabric_latency() -> float:
    port, line = free_port(), "fi_pingpong -p verbs -e msg -S 8 -I 100000"
    report = pair(
        f"{pinned(0)} {RUN} {line} -B {port}", port, f"{pinned(1)} {RUN} {line} -P {port} 127.0.0.1"
    )
    return float(report.split()[-2])


def rsockets(size: int, count: int, column: int, factor: float) -> Measurement:
    def run() -> float:
        port = free_port()
        rounds = 2_000_000_000 // max(size * count, 20_000)
        line = f"rstream -S {size} -C {count} -I {rounds} -p {port}"
        with start(f"{pinned(0)} {RUN} {line}") as server:
            while f":{port}" not in output("sh -c '\"$SOFTHCA\" status || true'"):
                time.sleep(0.01)
            report = output(f"{pinned(1)} {RUN} {line} -s 127.0.0.1")
            server.output()
        return factor * float(report.split()[column])

    return run


def milliseconds(line: str, runs: int) -> float:
    """The mean time of a command in a shell's loop."""
    loop = f"a=$(date +%s%N); for _ in $(seq {runs}); do {line}; done; echo $(($(date +%s%N) - a))"
    return int(output(f"sh -c '{loop}'")) / runs / 1e6


def cost_of_preloading() -> float:
    preload = output(f"{RUN} printenv LD_PRELOAD").strip()
    return milliseconds(f"LD_PRELOAD={preload} /bin/true", 300) - milliseconds("/bin/true", 300)


def idle_share() -> float:
    """Of a process with a QP and its posted receives, as a percentage of one core."""
    port = free_port()
    with start(f"{RUN} ibv_rc_pingpong -g 0 -p {port}") as server:
        server.wait_for_listener(port)
        threads = Path(f"/proc/{server.process.pid}/task")

        def nanoseconds() -> int:
            return sum(int(stat.read_text().split()[0]) for stat in threads.glob("*/schedstat"))

        time.sleep(0.1)
        before = nanoseconds()
        time.sleep(1)
        return (nanoseconds() - before) / 1e7


def one_core(line: str) -> Measurement:
    def run() -> float:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        try:
            return perftest(line, MICROSECONDS)()
        finally:
            os.sched_setaffinity(0, allowed)

    return run


def beside_hogs(line: str) -> Measurement:
    def run() -> float:
        hog = "sh -c 'while [ -d /proc/$PPID ]; do :; done'"
        with start(f"{pinned(0)} {hog}"), start(f"{pinned(1)} {hog}"):
            return perftest(line, MILLIONS_PER_SECOND)()

    return run


ROWS = [
    stock("odd-small-lat", "ib_send_lat -s 333 -n 100000"),
    stock("odd-medium-bw", "ib_send_bw -s 5003 -n 500000 -N"),
    stock("odd-large-bw", "ib_write_bw -s 3000017 -n 1500 -N"),
    stock("huge-bw", "ib_read_bw -s 268435456 -n 16 -t 4 -N"),
    stock("mtu-bw", "ib_send_bw -m 1024 -s 65536 -n 60000 -N"),
    stock("both-ways-bw", "ib_write_bw -b -s 65536 -n 40000 -N"),
    stock("uc-rate", "ib_send_bw -c UC -s 8 -n 2000000 -N"),
    stock("ud-rate", "ib_send_bw -c UD -s 8 -n 2000000 -N"),
    stock("ud-lat", "ib_send_lat -c UD -s 8 -n 100000"),
    stock("xrc-rate", "ib_send_bw -c XRC -s 8 -n 2000000 -N"),
    stock("srq-rate", "ib_send_bw --use-srq -s 8 -n 2000000 -N"),
    stock("write-rate", "ib_write_bw -s 8 -n 2000000 -N"),
    stock("read-rate", "ib_read_bw -s 8 -n 2000000 -N"),
    stock("read-lat", "ib_read_lat -s 8 -n 100000"),
    stock("atomic-rate", "ib_atomic_bw -n 2000000 -N"),
    stock("atomic-lat", "ib_atomic_lat -n 100000"),
    stock("events-lat", "ib_send_lat -e -s 8 -n 20000"),
    *(
        stock(f"fallback-{name}", line, ", without `process_vm_*`", Ends(client=APART))
        for name, line in (
            ("bw", "ib_write_bw -s 1048576 -n 4000 -N"),
            ("lat", "ib_read_lat -s 8 -n 100000"),
        )
    ),
    traffic("cold", "Send, 70 kB, unaligned, through 1 GiB", "send", 70_001, pool=GIB),
    traffic("sges", "Send, 70 kB in 32 SGEs", "send", 70_016, sges=32),
    traffic("wr", "`ibv_wr_rdma_write`, 8 B", "post", 8),
    *(
        traffic(f"threads-{n}", f"Send, 8 B, {n} threads at each end", "send", 8, threads=n)
        for n in (2, 8)
    ),
    *(
        traffic(f"qps-{mode}-{n}", f"{mode.title()}, 8 B, in turn on {n:,} QPs", mode, 8, qps=n)
        for mode in ("send", "write")
        for n in (100, 10_000)
    ),
    row(
        "cqs-bounce",
        "Send latency, 8 B, between two CQs of one thread",
        MICROSECONDS,
        scale("bounce 1000000"),
    ),
    row(
        "cqs-echo",
        "Replies, 8 B, from one thread to 64 QPs with a CQ each",
        MILLIONS_PER_SECOND,
        scale("echo 1000000 64"),
    ),
    row(
        "register-small",
        "Register and deregister 4 KiB, a million at once",
        MICROSECONDS,
        scale("register 4096 1000000"),
    ),
    row(
        "register-large",
        "Register and deregister 16 GiB",
        MICROSECONDS,
        scale(f"register {16 * GIB} 10000"),
    ),
    *(
        row(
            f"connect-{n}",
            f"Create, connect and destroy a pair of QPs, {n:,} at once",
            MICROSECONDS,
            scale(f"connect {n}"),
        )
        for n in (1000, 32_000)
    ),
    wire("wire-mtu-bw", "ib_write_bw -x 1 -m 1024 -s 65536 -n 20000 -N"),
    wire("wire-ipv6-bw", "ib_write_bw -x 2 -s 65536 -n 20000 -N", ", IPv6"),
    wire("wire-qps-bw", "ib_write_bw -x 1 -q 1000 -t 8 -s 16384 -n 50 -N"),
    wire("wire-loss-bw", "ib_write_bw -x 1 -s 65536 -n 3000 -N", ", 1% loss", "--fault drop=1%"),
    over_verbs("tag_lat", 8, 100_000, MICROSECONDS),
    over_verbs("tag_bw", MIB, 3000, GIGABYTES_PER_SECOND),
    row("libfabric", "`fi_pingpong` over softhca, 8 B", MICROSECONDS, libfabric_latency),
    row("rsockets-lat", "`rstream`, 8 B", MICROSECONDS, rsockets(8, 1, -1, 1)),
    row(
        "rsockets-bw",
        "`rstream`, 64 KiB",
        GIGABYTES_PER_SECOND,
        rsockets(64 * KIB, 10_000, -2, 1 / 8),
    ),
    *(
        row(f"one-core-{test}", f"`{test}`, both ends on one core", MICROSECONDS, one_core(test))
        for test in ("ib_send_lat", "ib_write_lat")
    ),
    row(
        "hogs",
        "`ib_send_bw -t 1`, a busy loop beside each end",
        MILLIONS_PER_SECOND,
        beside_hogs("ib_send_bw -s 8 -t 1 -n 100000 -N"),
    ),
    row("idle", "An idle device", "% of a core", idle_share),
    row("run", "`softhca run -- true`", "ms", lambda: milliseconds(f"{RUN} true", 30)),
    row("preload", "What the library adds to `true`", "ms", cost_of_preloading),
]
