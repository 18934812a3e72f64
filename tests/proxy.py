"""A faulty proxy before a server on loopback."""

import http.client
import http.server
import threading
from contextlib import contextmanager


class Handler(http.server.BaseHTTPRequestHandler):
    def forward(self):
        relay, self.body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.requests.append(self)
        if (answer := relay.intercept(self)) == "drop":
            return
        if answer is None:
            connection = http.client.HTTPConnection("127.0.0.1", relay.upstream)
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            status, headers, data = response.status, dict(response.getheaders()), response.read()
            connection.close()
            status = relay.meddle(self) or status
        else:
            status, headers, data = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | {k.title(): v for k, v in headers.items()}).items():
            if name not in ("Transfer-Encoding", "Connection", "Date", "Server"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if relay.cuts(self) else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_): ...


@contextmanager
def running(upstream, tls=None):
    """Its hooks get each request. `intercept` may answer in the server's place, with (status, headers, body) or "drop";
    `meddle` runs after the server, and may return another status; `cuts` says whether to send half of the body."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as relay:
        relay.request_queue_size = 128
        relay.server_bind(), relay.server_activate()
        if tls is not None:
            relay.socket = tls.wrap_socket(relay.socket, server_side=True)
        relay.upstream, relay.requests = upstream, []
        relay.intercept = relay.meddle = relay.cuts = lambda request: None
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield relay
        finally:
            relay.shutdown()


def error(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()
