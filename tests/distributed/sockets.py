"""Where processes listen, from Linux's /proc."""

import contextlib
import ipaddress
import os
from pathlib import Path

_LISTENING = "0A"


def listening_addresses(*pids):
    sockets, addresses = set(), set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            sockets.add(os.readlink(link))
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == _LISTENING and f"socket:[{fields[9]}]" in sockets:
                raw = bytes.fromhex(fields[1].partition(":")[0])
                addresses.add(str(ipaddress.ip_address(b"".join(raw[i : i + 4][::-1] for i in range(0, len(raw), 4)))))
    return sorted(addresses)
