"""A real S3 server on loopback, behind a link that counts requests, and can be slow or faulty."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY, SECRET = "tester", "not-a-real-secret"
_BYTES_A_SECOND = 80e6
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Link(ThreadingHTTPServer):
    """`requests` has each one's method and path. `fault` is asked about each, and may give a status, or "cut",
    "flip", "unconditional" or "lost reply". `moved` counts the bytes that came down, and those that went up."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port, delay):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.delay, self.requests, self.fault = port, delay, [], lambda method, path: None
        self.moved, self.lock = [0, 0], threading.Lock()

    def handle_error(self, *_):
        """A client that is killed leaves in the middle of a reply."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, due = "HTTP/1.1", True, 0

    def setup(self):
        super().setup()
        self.store = http.client.HTTPConnection("127.0.0.1", self.server.port)

    def relay(self):
        link, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0] if "Signature=" in self.path else self.path
        link.requests.append((self.command, path))
        time.sleep(link.delay)
        self.pace(1, len(sent))
        fault = link.fault(self.command, path)
        if isinstance(fault, int):
            body = _SLOW_DOWN.replace(b"SlowDown", b"Internal").replace(b"reduce", b"ignore")
            return self.reply(fault, [("Content-Length", len(body))], [_SLOW_DOWN if fault == 503 else body])
        if fault == "unconditional":
            link.drop(self.path)
        self.store.request(self.command, self.path, sent, dict(self.headers))
        reply = self.store.getresponse()
        headers = [pair for pair in reply.getheaders() if pair[0].lower() != "transfer-encoding"]
        if not fault and reply.getheader("Content-Length"):
            return self.reply(reply.status, headers, iter(lambda: reply.read(1 << 19), b""))
        body, self.close_connection = bytearray(reply.read()), fault in ("cut", "lost reply")
        headers += [("Content-Length", len(body))] * (reply.getheader("Content-Length") is None)
        if fault == "flip":
            body[len(body) // 2] ^= 1
        if fault != "lost reply":
            self.reply(reply.status, headers, [body[: len(body) // 2] if fault == "cut" else body])

    def reply(self, status, headers, parts):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        for part in parts:
            self.pace(0, len(part))
            self.wfile.write(part * (self.command != "HEAD"))

    def pace(self, direction, size):
        with self.server.lock:
            self.server.moved[direction] += size
        if self.server.delay and size:
            self.due = max(self.due, time.monotonic() - 0.005) + size / _BYTES_A_SECOND
            time.sleep(max(0, self.due - time.monotonic()))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


def _ports(count):
    """SeaweedFS also listens 10,000 above each of its ports."""
    found = []
    while len(found) < count:
        port = 11_000 + int.from_bytes(os.urandom(2)) % 9000
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 10_000)),
        ):
            found += [port] * (port not in found)
    return found


@contextlib.contextmanager
def s3_server(weed, delay=0.0):
    """Yields the link, and the environment variables that lead to it and nowhere else."""
    master, volume, filer, s3 = _ports(4)
    with tempfile.TemporaryDirectory() as folder:
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(
            json.dumps({"identities": [identity, {"name": "anonymous", "actions": ["Read:public"]}]})
        )
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.port": master,
            # Without it, SeaweedFS 4.12 to 4.20 redirects its own clients, and may then keep a core busy for good.
            "master.port.grpc": master + 10_000,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.port": volume,
            "volume.max": 40,
            "filer.port": filer,
            "s3": "true",
            "s3.port": s3,
            "s3.port.iceberg": 0,
            "s3.config": f"{folder}/s3.json",
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
            Link(s3, delay) as link,
        ):
            try:
                deadline = time.monotonic() + 120
                while (probe := socket.socket()).connect_ex(("127.0.0.1", s3)):
                    probe.close()
                    assert server.poll() is None and time.monotonic() < deadline, "SeaweedFS did not start"
                    time.sleep(0.2)
                probe.close()
                threading.Thread(target=link.serve_forever, daemon=True).start()
                yield (
                    link,
                    {
                        "AWS_ACCESS_KEY_ID": KEY,
                        "AWS_SECRET_ACCESS_KEY": SECRET,
                        "AWS_DEFAULT_REGION": "us-east-1",
                        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{link.server_port}",
                        "AWS_EC2_METADATA_DISABLED": "true",
                        "AWS_CONFIG_FILE": f"{folder}/none",
                        "AWS_SHARED_CREDENTIALS_FILE": f"{folder}/none",
                        "NO_PROXY": "127.0.0.1",
                    },
                )
                link.shutdown()
            finally:
                server.kill()
