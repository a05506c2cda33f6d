"""How fast a link says that it is."""

import array
import fcntl
import socket
import struct

SIOCETHTOOL = 0x8946
GET_SETTINGS = 1
SETTINGS = struct.Struct("=I8xH14xH14x")  # `ethtool_cmd`: the command, and the two halves of the speed
REQUEST = struct.Struct("16sP16x")
# Older tun and tap devices claim 10 Mbit/s whatever they can carry, and a link that does not know says -1.
BELIEVABLE = range(100, 1 << 24)


def megabits_of(index: int) -> int:
    """0 if it is not known. It asks the kernel, since /sys may show another namespace's links."""
    settings = array.array("B", SETTINGS.pack(GET_SETTINGS, 0, 0))
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as any_socket:
            name = socket.if_indextoname(index).encode()
            fcntl.ioctl(any_socket, SIOCETHTOOL, REQUEST.pack(name, settings.buffer_info()[0]))
    except OSError:
        return 0
    _, low, high = SETTINGS.unpack(settings)
    speed: int = high << 16 | low
    return speed if speed in BELIEVABLE else 0
