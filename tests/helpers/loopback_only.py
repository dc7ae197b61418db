"""Runs a command in a network namespace that has only loopback, and counts its attempts to reach anything else."""

import fcntl
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

_SET_FLAGS, _UP = 0x8914, 0x41


def command(arguments, count_file):
    return ["unshare", "--map-root-user", "--net", sys.executable, __file__, str(count_file), *arguments]


def _unrouted():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    version_6 = Path("/proc/net/snmp6")
    counts = re.findall(r"Ip6OutNoRoutes\s+(\d+)", version_6.read_text()) if version_6.exists() else []
    return int(values[names.index("OutNoRoutes")]) + sum(map(int, counts))


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    status = subprocess.call(sys.argv[2:])
    Path(sys.argv[1]).write_text(str(_unrouted()))
    sys.exit(status)
