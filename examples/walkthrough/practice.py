"""A simulated crawler and a webhook to practise on, for docs/walkthrough.md. It fetches nothing."""

import json
import sqlite3
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

PENDING, VISITED, SKIPPED, IN_PROGRESS = 0, 1, -1, 2
PAGES = [
    ("news.example", VISITED, 900),
    ("shop.example", SKIPPED, 60),
    ("blog.example", SKIPPED, 37),
    ("gone.example", SKIPPED, 3),
    ("wiki.example", IN_PROGRESS, 5),
]


def create() -> None:
    with closing(sqlite3.connect("crawl.db")) as db, db:
        db.execute("CREATE TABLE urls (id INTEGER PRIMARY KEY, url TEXT, visited INTEGER NOT NULL)")
        rows = [(f"https://{host}/{page}", status) for host, status, pages in PAGES for page in range(1, pages + 1)]
        db.executemany("INSERT INTO urls (url, visited) VALUES (?, ?)", rows)
    print(f"Created crawl.db, with {len(rows):,} simulated URLs.")


def crawl() -> None:
    with closing(sqlite3.connect("crawl.db", timeout=10)) as db, db:
        mark = "UPDATE urls SET visited = ? WHERE visited = ? AND url LIKE ?"
        skipped = db.execute(mark, [SKIPPED, PENDING, "https://gone.example/%"]).rowcount
        fetched = db.execute(mark, [VISITED, PENDING, "%"]).rowcount
    print(f"The simulated crawler fetched {fetched} URLs and skipped {skipped}.")


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(message["title"], flush=True)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Only the titles are printed."""


match sys.argv[1:]:
    case ["create"]:
        create()
    case ["crawl"]:
        crawl()
    case ["listen", port]:
        HTTPServer(("127.0.0.1", int(port)), Webhook).serve_forever()
    case _:
        sys.exit("Usage: practice.py create | crawl | listen PORT")
