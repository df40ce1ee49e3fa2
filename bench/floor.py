"""The least that reading bench.orders can cost: floor.py PORT ROWS.

Two connections each ask for half of the rows in the binary protocol, and discard the bytes.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import pymysql

PREPARE, EXECUTE, QUIT = b"\x16", b"\x17", b"\x01"
FEWEST_BYTES_A_ROW = 80


def packet(payload: bytes) -> bytes:
    return len(payload).to_bytes(4, "little") + payload


def discard(port: int, condition: str) -> int:
    connection = pymysql.connect(host="127.0.0.1", port=port, user="root", ssl_disabled=True)
    socket, buffer, total = connection._sock, bytearray(1 << 18), 0
    socket.sendall(packet(PREPARE + f"SELECT * FROM bench.orders WHERE {condition}".encode()))
    statement = socket.recv(9)[5:]
    # The server hangs up after the last row, so no packet has to be looked at.
    socket.sendall(packet(EXECUTE + statement + b"\0\1\0\0\0") + packet(QUIT))
    while count := socket.recv_into(buffer):
        total += count
    return total


if __name__ == "__main__":
    port, rows = map(int, sys.argv[1:])
    with ThreadPoolExecutor() as pool:
        total = sum(pool.map(discard, [port] * 2, [f"id <= {rows // 2}", f"id > {rows // 2}"]))
    if total < FEWEST_BYTES_A_ROW * rows:
        raise SystemExit(f"only {total} bytes have come")
