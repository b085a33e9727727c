"""/metrics, /healthz and /readyz."""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import structlog
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from config.errors import SettingsError
from config.values import Address

log = structlog.get_logger()


def serve_http(address: Address, registry: CollectorRegistry, probes: dict[str, Callable[[], bool]]) -> str:
    """Serves until the process ends. Returns the address that it listens on."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, kind = self.path.partition("?")[0], "text/plain; charset=utf-8"
            if path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                status, body = 200, encode(registry)
            elif path in probes:
                status, body = (200, b"ok\n") if probes[path]() else (503, b"unavailable\n")
            else:
                status, body = 404, b"Not found. Try /metrics, /healthz or /readyz.\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def handle(self) -> None:
            with suppress(OSError):  # the client has hung up
                super().handle()

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            log.exception("unexpected error", task="answer a request")

    try:
        server = Server(address, Handler)
    except (OSError, TypeError) as error:
        raise SettingsError(
            f"RECRAWL_METRICS_ADDRESS: cannot listen on {address.host}:{address.port} ({error}). "
            "Choose a free port on an address of this host, or `off`."
        ) from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
    return f"{f'[{address.host}]' if ':' in address.host else address.host}:{server.server_address[1]}"
