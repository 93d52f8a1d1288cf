"""A webhook's receiver, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status if self.path.endswith("/hooks/s3cret?sig=1") else 404
        headers, text = {"Location": "/elsewhere"}, b"ok"
        if self.server.refusals:
            status, headers, text = self.server.refusals.pop(0)
        elif status == 200:
            self.server.bodies.append(body)
            self.server.headers.append(self.headers)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.bodies, self.headers = 200, [], []
        self.refusals = []  # the status, headers and body of the next answers
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/s3cret?sig=1"

    @property
    def told(self):
        return [(body["alert"]["kind"], body["alert"]["state"]) for body in self.bodies]


@contextmanager
def receiving(tls=None):
    with Receiver() as receiver:
        if tls:
            receiver.socket = tls.wrap_socket(receiver.socket, server_side=True)
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
