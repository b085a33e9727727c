"""A TCP proxy on loopback that stands for the network between recrawl and a database server.

It can fail at a chosen statement (`trap`), lead new connections to another server (`switch_to`), stop relaying on
the open ones (`silence_open_connections`), and add `delay` seconds to each request. It counts connections too.
"""

import re
import select
import socket
import threading
import time
from contextlib import suppress

from tests.support.servers import free_port

RELEASE = rb"(?<!EXPLAIN )UPDATE [`\"]urls"
_LONGEST_SILENCE = 120  # seconds, after which the server learns that a silent connection is gone


class Proxy:
    def __init__(self, target_port):
        self._target, self.port = target_port, free_port()
        self._closing, self._lock, self._trap = threading.Event(), threading.Lock(), None
        self.is_down, self.sprung, self.seen = False, threading.Event(), bytearray()
        self.records, self.sprung_at = False, None
        self.delay, self.peak_connections = 0, 0
        self.drops, self.replaces = None, (b"", b"")  # a connection that sends these bytes; some bytes by others
        self._clients, self._silent = set(), set()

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

    def switch_to(self, target_port):
        """A failover: open connections stay with the old server."""
        self._target = target_port

    def silence_open_connections(self):
        """As when a firewall forgets them: neither end is told, and new connections work."""
        with self._lock:
            self._silent |= self._clients

    def drop_silent_connections(self):
        """Closes them at both ends, so that a long test does not fill the server."""
        with self._lock:
            self._silent.clear()

    @property
    def open_connections(self):
        """Asks the kernel, because a client may close one and open the next before our thread has noticed."""
        with self._lock:
            hang_ups = select.poll()
            for client in self._clients:
                hang_ups.register(client, select.POLLRDHUP)
            return len(self._clients) - len(hang_ups.poll(0))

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
                client = self._listener.accept()[0]
                with self._lock:
                    self._clients.add(client)
                self.peak_connections = max(self.peak_connections, self.open_connections)
                self._threads.append(threading.Thread(target=self._serve, args=(client,)))
                self._threads[-1].start()

    def _serve(self, client):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(client, server)
            deadline = time.monotonic() + _LONGEST_SILENCE
            while client in self._silent and time.monotonic() < deadline and not self._closing.wait(0.1):
                pass
        with self._lock:
            self._clients.remove(client)
            self._silent.discard(client)
        client.close()

    def _relay(self, client, server):
        action = None
        while not (self._closing.is_set() or self.is_down or client in self._silent):
            for end in select.select([client, server], [], [], 0.05)[0]:
                if client in self._silent or not (data := end.recv(1 << 20)):
                    return
                if end is client and self.drops and self.drops in data:
                    return
                data = data.replace(*self.replaces) if end is client and self.replaces[0] else data
                if end is server:
                    client.sendall(data)
                    continue
                if self.delay:
                    self._closing.wait(self.delay)
                server.sendall(data)
                if self.records:
                    self.seen += data
                action = action or self._spring(data)
                if callable(action):
                    action()
                    action = None
                    self.sprung.set()
                elif action == "go silent":
                    with self._lock:
                        self._silent.add(client)
                    self.sprung.set()
                    return
                elif action and b"COMMIT" in data:
                    server.recv(1 << 20)
                    self.sprung.set()
                    return
