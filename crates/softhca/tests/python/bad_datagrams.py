#!/usr/bin/env python3
"""Sends ten datagrams of each kind that a RoCEv2 port must drop, then random ones.

Usage: bad_datagrams.py SOURCE DESTINATION QPN, where SOURCE is not the QP's peer.
"""

import random
import socket
import struct
import sys
import zlib

ROCE_PORT = 4791
WRITE_ONLY = 0x0A
DATAGRAM = 0x64

source, destination, qpn = sys.argv[1], sys.argv[2], int(sys.argv[3])
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
sender.bind((source, 0))


def bth(opcode: int, qp: int, pkey: int = 0xFFFF) -> bytes:
    return struct.pack("!BBHII", opcode, 0, pkey, qp, 0)


def sealed(body: bytes) -> bytes:
    length = 8 + len(body) + 4
    ip = struct.pack("!BBHHHBBH", 0x45, 0xFF, 20 + length, 0, 0x4000, 0xFF, 17, 0xFFFF)
    ip += socket.inet_aton(source) + socket.inet_aton(destination)
    udp = struct.pack("!HHHH", sender.getsockname()[1], ROCE_PORT, length, 0xFFFF)
    covered = b"\xff" * 8 + ip + udp + body[:4] + b"\xff" + body[5:]
    return body + struct.pack("<I", zlib.crc32(covered))


kinds = [
    b"",
    bth(WRITE_ONLY, qpn) + bytes(20),
    sealed(bth(WRITE_ONLY, qpn) + bytes(16)),
    sealed(bth(WRITE_ONLY, qpn + 1000) + bytes(16)),
    sealed(bth(DATAGRAM, qpn) + bytes(8)),
    sealed(bth(DATAGRAM, 1, pkey=0x8001) + bytes(8 + 256)),
    sealed(bth(DATAGRAM, 1) + bytes(8 + 256)),
]
for datagram in kinds * 10:
    sender.sendto(datagram, (destination, ROCE_PORT))

chance = random.Random(1)
for _ in range(3000):
    header = bth(chance.randrange(256), chance.choice([1, qpn]))
    body = header + chance.randbytes(chance.choice([0, 3, 16, 28, 264, 5000]))
    sender.sendto(sealed(body), (destination, ROCE_PORT))
