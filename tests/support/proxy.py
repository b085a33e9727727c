"""A TCP proxy on loopback that fails at a chosen statement."""

import re
import select
import socket
import threading
import time
from contextlib import suppress

from tests.support.servers import free_port

RELEASE = rb"(?<!EXPLAIN )UPDATE [`\"]urls"


class Proxy:
    def __init__(self, target_port):
        self._target, self.port = target_port, free_port()
        self._closing, self._lock, self._trap = threading.Event(), threading.Lock(), None
        self.is_down, self.sprung, self.seen = False, threading.Event(), bytearray()
        self.records, self.sprung_at = False, None

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def route(self, url):
        return re.sub(r":\d+/", f":{self.port}/", url) + "?sslmode=disable"

    def trap(self, action, *, at=RELEASE, skip=0):
        """`action` is a function, called once the server has the statement; or "lose commit reply", or "go silent"."""
        self.sprung.clear()
        self._trap = [action, at, skip]

    def disarm(self):
        with self._lock:
            self._trap = None

    def _spring(self, data):
        with self._lock:
            if not (self._trap and re.search(self._trap[1], data)):
                return None
            self._trap[2] -= 1
            if self._trap[2] >= 0:
                return None
            action, self._trap, self.sprung_at = self._trap[0], None, time.time()
            return action

    def _accept(self):
        while not self._closing.is_set():
            if select.select([self._listener], [], [], 0.05)[0]:
                self._threads.append(threading.Thread(target=self._relay, args=(self._listener.accept()[0],)))
                self._threads[-1].start()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            action = None
            while not (self._closing.is_set() or self.is_down):
                for end in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := end.recv(1 << 20)):
                        return
                    (server if end is client else client).sendall(data)
                    if end is server:
                        continue
                    if self.records:
                        self.seen += data
                    action = action or self._spring(data)
                    if callable(action):
                        action()
                        action = None
                        self.sprung.set()
                    elif action == "go silent":
                        self.sprung.set()
                        self._closing.wait(120)
                        return
                    elif action and b"COMMIT" in data:
                        server.recv(1 << 20)
                        self.sprung.set()
                        return
