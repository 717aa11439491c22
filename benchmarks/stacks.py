"""rdma_cm's connections, and Open MPI over softhca beside its own shared memory."""

import tempfile

from measure import CHECKOUT, GIGABYTES_PER_SECOND, MICROSECONDS, Measurement, Row, compiled, output

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to hwthread --use-hwthread-cpus -np 2"
OVER_UCX = (
    f'"$SOFTHCA" run -- {MPIRUN} --mca btl self --mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self'
)
OVER_OFI = (
    f'"$SOFTHCA" run -- {MPIRUN} --mca btl self --mca pml cm --mca mtl ofi '
    "--mca mtl_ofi_provider_include 'verbs;ofi_rxm'"
)
SHARED_MEMORY = f"{MPIRUN} --mca pml ob1 --mca btl self,vader"


def connections() -> float:
    """Each is resolved, connected, used for a checked message each way, and closed."""
    sources = CHECKOUT / "crates/softhca/tests/c/rdma_cm"
    program = compiled(str(sources / "cycles.c"), f"'{sources}/cm.c' -lrdmacm -libverbs")
    return float(output(f'"$SOFTHCA" run -- {program} 5000').split()[0])


def netpipe(launcher: str, size: int, unit: str) -> Measurement:
    def run() -> float:
        with tempfile.NamedTemporaryFile("r") as results:
            output(f"{launcher} NPopenmpi -l {size} -u {size} -p 0 -o {results.name}")
            # NetPIPE's megabit has 2**20 bits.
            bytes_per_second = float(results.read().split()[1]) * 2**20 / 8
        return size / bytes_per_second * 1e6 if unit == MICROSECONDS else bytes_per_second / 1e9

    return run


ROWS = [
    Row("connections", "rdma_cm connect, transfer and close", "/s", connections, {}),
    *(
        Row(
            f"mpi-{name.lower()}-{quantity}",
            f"MPI {quantity} over {name}, {label}",
            unit,
            netpipe(launcher, size, unit),
            {"Open MPI's shared memory": netpipe(SHARED_MEMORY, size, unit)},
        )
        for name, launcher in (("UCX", OVER_UCX), ("OFI", OVER_OFI))
        for quantity, label, size, unit in (
            ("latency", "8 B", 8, MICROSECONDS),
            ("bandwidth", "1 MiB", 2**20, GIGABYTES_PER_SECOND),
        )
    ),
]
