#!/usr/bin/env python3
"""Has Scapy confirm the ICRC of every RoCEv2 packet in a capture, and prints how many there are."""

import sys

from scapy.contrib.roce import BTH
from scapy.utils import PcapReader


def main(path: str) -> None:
    count = 0
    for frame in PcapReader(path):
        if BTH in frame:
            count += 1
            sent = bytes(frame[BTH])[-4:]
            if frame[BTH].compute_icrc(b"") != sent:
                sys.exit(f"packet {count} has a wrong ICRC: {frame.summary()}")
    print(count)


main(sys.argv[1])
