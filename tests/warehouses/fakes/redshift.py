"""PostgreSQL, from which Redshift descends, behind a relay that lets Redshift's driver log in."""

import re
import secrets
import select
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

from tests.live.airflow import sql
from tests.warehouses.servers import postgres_connection

# As in Redshift, a backslash escapes in every text.
_SETTINGS = {b"standard_conforming_strings": b"off", b"escape_string_warning": b"off"}
_VERSION = re.compile(rb"S\0\0\0.server_version\0[^\0]*\0", re.DOTALL)
_REDSHIFTS_VERSION = b"S\0\0\0\x19server_version\08.0.2\0"


@contextmanager
def redshift(url):
    """Take the URL of a PostgreSQL database, and give Airflow's connection of the type redshift."""
    postgres = postgres_connection(url)
    role, password = postgres["schema"], secrets.token_hex()
    sql(url, f"SET password_encryption = md5; CREATE USER {role} SUPERUSER PASSWORD '{password}'")
    login = {"conn_type": "redshift", "login": role, "password": password, "extra": {"ssl": False}}

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            with (
                socket.create_connection(("127.0.0.1", postgres["port"])) as server,
                suppress(ConnectionError),
            ):
                size, version = struct.unpack("!ii", client.recv(8, socket.MSG_WAITALL))
                words = client.recv(size - 8, socket.MSG_WAITALL).split(b"\0")
                sent = dict(zip(words[::2], words[1::2], strict=False))
                known = {key: sent[key] for key in (b"user", b"database")} | _SETTINGS
                startup = b"".join(b"%s\0%s\0" % pair for pair in known.items()) + b"\0"
                server.sendall(struct.pack("!ii", len(startup) + 8, version) + startup)
                other = {client: server, server: client}
                for end in other:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(_VERSION.sub(_REDSHIFTS_VERSION, data))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield postgres | login | {"port": relay.server_address[1]}
        finally:
            relay.shutdown()
