"""A real mail server and a real web server on loopback, which keep what they are sent."""

import email
import email.policy
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.servers import free_port

SECRET = "t0ken-Zq81"


class MailServer:
    def __enter__(self):
        self.mails = []
        self._server = Controller(self, hostname="127.0.0.1", port=free_port(), ready_timeout=30)
        self._server.start()
        self.url = f"mailto://127.0.0.1:{self._server.port}?from=recrawl@example.com&to={SECRET}@example.com"
        return self

    def __exit__(self, *_):
        self._server.stop()

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address.startswith("nobody@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    @property
    def titles(self):
        return [mail["Subject"] for mail in self.mails]


class WebServer:
    """It answers with `status`, or with what `refuses` gives. While `is_answering` is clear, it says nothing."""

    def __enter__(self):
        self.status, self.requests, self.messages, self.beats = 200, 0, [], []
        self.refuses, self.reply, self.redirect = lambda message: None, b"", None
        self.is_answering = threading.Event()
        self.is_answering.set()
        web = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.answer(web.beats, (self.path, self.headers["Authorization"]))

            def do_POST(self):
                self.answer(web.messages, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

            def answer(self, kept, request):
                status = (self.command == "POST" and web.refuses(request)) or web.status
                status = 302 if web.redirect and self.path != web.redirect else status
                web.requests += 1
                web.is_answering.wait(120)
                if status == 200:
                    kept.append(request)
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(web.reply)))
                    self.send_header("Location", web.redirect or "")
                    self.end_headers()
                    self.wfile.write(web.reply)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url, self.heartbeat_url = f"json://{self.address}/{SECRET}", f"http://{self.address}/{SECRET}"
        return self

    def __exit__(self, *_):
        self.is_answering.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def titles(self):
        return [message["title"] for message in self.messages]
