"""Subnet management on a large simulated fabric."""

import tempfile
import time
from pathlib import Path

from measure import CHECKOUT, Row, RunError, output, start

HOSTS = 2048
TOPOLOGY = CHECKOUT / f"target/benchmarks/fat-tree-{HOSTS}.net"


def topology() -> Path:
    TOPOLOGY.parent.mkdir(parents=True, exist_ok=True)
    TOPOLOGY.write_text(output(f"'{CHECKOUT}/scripts/fat-tree' {HOSTS}"))
    return TOPOLOGY


def sweep_and_discover(prefix: str) -> float:
    """Time both programs, each run behind `prefix`, on a fabric that is already loaded."""
    with tempfile.TemporaryDirectory() as directory:
        prefix = f"env -C {directory} OSM_CACHE_DIR=. OSM_TMP_DIR=. {prefix}"
        began = time.perf_counter()
        output(f"{prefix} /usr/sbin/opensm --once --log_file opensm.log")
        discovered = output(f"{prefix} /usr/sbin/ibnetdiscover")
        seconds = time.perf_counter() - began
        log = Path(directory, "opensm.log").read_text()
    if "SUBNET UP" not in log or discovered.count("\nCa\t") != HOSTS:
        raise RunError(f"the subnet did not come up whole:\n{log}")
    return seconds


def under_softhca() -> float:
    output(f""""$SOFTHCA" up --topology '{topology()}'""")
    try:
        return sweep_and_discover('"$SOFTHCA" run --')
    finally:
        output('"$SOFTHCA" down')


def under_ibsim() -> float:
    name = "IBSIM_SOCKNAME=$SOFTHCA_FABRIC"
    limits = "--Nodes 4096 --Switches 256 --Ports 16384"
    with start(f"env {name} stdbuf -oL ibsim -s -n {limits} '{topology()}'") as simulator:
        printed = Path(f"/proc/self/fd/{simulator.log.fileno()}")
        while "simulator ready" not in printed.read_text():
            if simulator.process.poll() is not None:
                raise RunError(f"ibsim did not start:\n{printed.read_text()}")
            time.sleep(0.005)
        return sweep_and_discover(f"{name} ibsim-run")


ROWS = [
    Row(
        "subnet-sweep",
        f"OpenSM sweep plus ibnetdiscover, {HOSTS:,} hosts",
        "s",
        under_softhca,
        {"ibsim": under_ibsim},
        floor=1,
        goal=0.5,
    )
]
