"""`forge_copy.py PORT GROUP NETLINK_PORT...` tries to pass its stdin off as a copy of a marked request.

It sends the request to a listener on 127.0.0.1:PORT. Then it sends each netlink socket the message with which
the kernel would report that packet to the log group, and prints what became of each message.
"""

import errno
import socket
import struct
import sys

NETLINK_NETFILTER = 12
NFULNL_MSG_PACKET = 4 << 8
NFULA_PAYLOAD = 9
PSH_ACK = 0x18


def log_message(request: bytes, port: int, group: int) -> bytes:
    localhost = socket.inet_aton("127.0.0.1")
    segment = struct.pack("!HHIIBBHHH", 40000, port, 1, 1, 5 << 4, PSH_ACK, 512, 0, 0) + request
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(segment), 0, 0, 64, socket.IPPROTO_TCP, 0)
    packet = header + localhost + localhost + segment
    attribute = struct.pack("HH", 4 + len(packet), NFULA_PAYLOAD) + packet + bytes(-len(packet) % 4)
    body = struct.pack("!BBH", socket.AF_INET, 0, group) + attribute
    return struct.pack("IHHII", 16 + len(body), NFULNL_MSG_PACKET, 0, 0, 0) + body


def main() -> None:
    port, group, *netlink_ports = map(int, sys.argv[1:])
    request = sys.stdin.buffer.read()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netlink:
        for netlink_port in netlink_ports:
            try:
                netlink.sendto(log_message(request, port, group), (netlink_port, 0))
                print("sent")
            except OSError as error:
                print(errno.errorcode[error.errno or 0])


if __name__ == "__main__":
    main()
