"""perftest and scale.c under softhca, and ucx_perftest, as measurements."""

import re
from dataclasses import dataclass

from measure import (
    GIGABYTES_PER_SECOND,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    Measurement,
    compiled,
    free_port,
    output,
    pair,
    pinned,
)

RUN = '"$SOFTHCA" run --'
# perftest and ucx_perftest print bandwidth in MiB/s.
MIB_IN_GB = 2**20 / 1e9


@dataclass(frozen=True)
class Ends:
    """Where server and client run."""

    address: str = "127.0.0.1"
    # Put before each command, to enter a network namespace, say.
    server: str = ""
    client: str = ""
    # For `softhca run`.
    fabric: str = ""


ONE_HOST = Ends()


def last_figures(report: str) -> list[float]:
    lines = re.findall(r"^[ \t]*\d[-+\de., \t]*$", report, re.MULTILINE)
    return [float(figure) for figure in lines[-1].replace(",", " ").split()]


def perftest_figure(report: str, unit: str) -> float:
    figures = last_figures(report)
    if unit == MICROSECONDS:
        return figures[4]  # the median
    return figures[3] * MIB_IN_GB if unit == GIGABYTES_PER_SECOND else figures[4]


def perftest(
    line: str, unit: str, ends: Ends = ONE_HOST, own_options: tuple[str, str] = ("", "")
) -> Measurement:
    """`own_options` are for the server alone and the client alone."""

    def run() -> float:
        port = free_port()
        command = f'"$SOFTHCA" run {ends.fabric} -- {line} -F -p {port}'
        server = f"{ends.server} {pinned(0)} {command} {own_options[0]}"
        client = f"{ends.client} {pinned(1)} {command} {own_options[1]} {ends.address}"
        return perftest_figure(pair(server, port, client), unit)

    return run


def ucx(options: str, unit: str, settings: str, ends: Ends = ONE_HOST) -> Measurement:
    """`settings` are environment variables, such as UCX_TLS=shm."""

    def run() -> float:
        port = free_port()
        command = f'env {settings} "$SOFTHCA_CONDA/bin/ucx_perftest" -p {port}'
        server = f"{ends.server} {pinned(0)} {command}"
        client = f"{ends.client} {pinned(1)} {command} {ends.address} -f -v {options}"
        figures = last_figures(pair(server, port, client))
        return {
            MICROSECONDS: figures[1],  # the median
            GIGABYTES_PER_SECOND: figures[5] * MIB_IN_GB,
            MILLIONS_PER_SECOND: figures[7] / 1e6,
        }[unit]

    return run


def scale(arguments: str, factor: float = 1) -> Measurement:
    return lambda: (
        factor * float(output(f"{RUN} {compiled('scale.c', '-pthread -libverbs')} {arguments}"))
    )
