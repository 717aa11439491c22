#!/usr/bin/python3
"""mooncake_transfer.py OWN_ADDRESS [TARGET BUFFER]: moves data with Mooncake's transfer engine.

The target prints its name and buffer. The initiator reads the buffer's first half and writes its
second, and each side compares what it got.
"""

import ctypes
import random
import sys
import time

from mooncake.engine import TransferEngine

HALF = 3_000_017
FROM_TARGET, FROM_INITIATOR = (random.Random(seed).randbytes(HALF) for seed in (1, 2))


def main(own: str, target: str | None = None, remote: str = "0") -> None:
    engine = TransferEngine()
    assert engine.initialize(own, "P2PHANDSHAKE", "rdma", "") == 0
    # The last byte says that all before it has been written.
    buffer = ctypes.create_string_buffer(2 * HALF + 1)
    local = ctypes.addressof(buffer)
    assert engine.register_memory(local, len(buffer)) == 0
    if target is None:
        buffer[:HALF] = FROM_TARGET
        print(f"{own}:{engine.get_rpc_port()} {local}", flush=True)
        while buffer[-1] == b"\0":
            time.sleep(0.01)
    else:
        buffer[HALF:] = FROM_INITIATOR + b"\1"
        assert engine.transfer_sync_read(target, local, int(remote), HALF) == 0
        for offset, length in [(HALF, HALF), (2 * HALF, 1)]:
            there = int(remote) + offset
            assert engine.transfer_sync_write(target, local + offset, there, length) == 0
    assert buffer[:-1] == FROM_TARGET + FROM_INITIATOR
    print("compared", HALF, flush=True)


main(*sys.argv[1:])
