"""Azure's and Google's object stores on loopback. .ci/suites/clouds.sh installs them."""

import base64
import os
import re
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import HTTPServer
from urllib.parse import unquote

import httpx

from banditflow.demo.home import free_port
from tests.serving.servers import eventually

KEY = base64.b64encode(b"for tests alone").decode()


@contextmanager
def azurite(program):
    """Microsoft's own emulator. Gives a connection string."""
    port = free_port()
    options = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent", "--disableTelemetry"]
    command = [program, *options, "--inMemoryPersistence", "--skipApiVersionCheck"]
    with subprocess.Popen(command, env=os.environ | {"AZURITE_ACCOUNTS": f"tests:{KEY}"}) as process:
        try:
            eventually(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None
            yield f"AccountName=tests;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/tests;"
        finally:
            process.terminate()


def _listens(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}", trust_env=False)
    except httpx.TransportError:
        return False


@contextmanager
def google():
    """gcp-storage-emulator, one request at a time. It ignores preconditions, so that part is added here."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.storage import Storage

    class Refusing(Storage):
        only_new = False

        def create_file(self, bucket, name, *rest, **more):
            if self.only_new and self.honours_preconditions:
                try:
                    self.get_file_obj(bucket, name)
                except NotFound:
                    pass
                else:
                    raise FileExistsError(name)
            return super().create_file(bucket, name, *rest, **more)

    class Handler(server.RequestHandler):
        def do_POST(self):
            if self.path == "/token":
                self.rfile.read(int(self.headers["Content-Length"]))
                return self._answer(200, b'{"access_token": "granted", "expires_in": 3600}')
            storage.only_new = "ifGenerationMatch=0" in self.path
            storage.last_login = self.headers["Authorization"]
            try:
                return super().do_POST()
            except FileExistsError:
                return self._answer(412, b"{}")

        def do_GET(self):
            """Google sends an object that has a content encoding whole, whatever range was asked for."""
            path, _, query = unquote(self.path).partition("?")
            if "alt=media" in query and (named := re.search(r"/b/([^/]+)/o/(.+)", path)):
                with suppress(NotFound):
                    if encoding := storage.get_file_obj(*named.groups()).get("contentEncoding"):
                        return self._answer(200, storage.get_file(*named.groups()), encoding)
            return super().do_GET()

        def _answer(self, status, body, encoding=None):
            self.send_response(status)
            if encoding:
                self.send_header("Content-Encoding", encoding)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Patient(HTTPServer):
        request_queue_size = 128

    storage = Refusing(use_memory_fs=True)
    storage.honours_preconditions = True
    with Patient(("127.0.0.1", 0), partial(Handler, storage)) as http:
        storage.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield storage
        http.shutdown()
