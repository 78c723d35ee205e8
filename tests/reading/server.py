"""A folder on loopback: as a web server, as S3's objects, and as a data set on the Hub. It can be slow or faulty."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


def environment_for(endpoint):
    """With dummy keys, and with nothing left for a client to look up elsewhere."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "HF_ENDPOINT": endpoint,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        time.sleep(self.server.delay)
        path, root = unquote(urlsplit(self.path).path), self.server.root
        self.server.requests.append(f"{self.command} {path}")
        if self.server.refuses(self):
            return self.answer(403)
        if reply := self.server.interferes(self):
            status, headers = reply
            return self.answer(status, headers=headers)
        if match := re.fullmatch(r"/api/datasets/(\w+/[\w-]+)(?:/revision/(.+)|/tree/(\w+)(.*))?", path):
            return self.hub_api(root / match[1], match[2] or match[3] or "main", match[4])
        # A data set is a folder for each commit, and `main` is a link.
        file = root / re.sub(r"^datasets/(.*?)/resolve/", r"\1/", path.lstrip("/"))
        if file.is_dir():
            links = "".join(
                f'<a href="{self.server.link(each.name)}{"/" * each.is_dir()}">x</a>' for each in file.iterdir()
            )
            links += '<a href="../">up</a><a href="?C=N;O=D">sort</a><a href="#top">top</a>'
            return self.answer(200, f"<html>{links}</html>".encode(), {"Content-Type": "text/html"})
        return self.send_file(file) if file.is_file() else self.answer(404)

    do_HEAD = do_GET

    def hub_api(self, repository, revision, folder):
        commit = (repository / revision).resolve()
        if not commit.is_dir():
            return self.answer(
                404, headers={"X-Error-Code": "RevisionNotFound" if repository.exists() else "RepoNotFound"}
            )
        if folder is None:
            return self.answer(200, json.dumps({"id": repository.name, "sha": commit.name}).encode())
        if not (place := commit / folder.lstrip("/")).is_dir():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        found = place.rglob("*") if "recursive=true" in self.path.lower() else place.iterdir()
        entries = [
            {"type": "file" if each.is_file() else "directory", "path": str(each.relative_to(commit))}
            | {"size": each.stat().st_size, "oid": "0"}
            for each in found
        ]
        return self.answer(200, json.dumps(entries).encode())

    def send_file(self, path):
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            start, end, headers = 0, status.st_size, {"ETag": f'"{status.st_mtime_ns}"', "Content-Type": "a/b"}
            fault = self.server.faults.pop(0) if self.server.faults and self.command == "GET" else None
            if fault == "busy":
                return self.answer(503)
            wanted = fault != "whole" and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if wanted and int(wanted[1]) >= end:
                return self.answer(416, headers={"Content-Range": f"bytes */{end}"})
            if wanted:
                start, end = int(wanted[1]), min(end, int(wanted[2] or end) + 1) - (fault == "short")
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
            self.answer(206 if wanted else 200, b"", headers | {"Content-Length": end - start})
            if self.command == "GET" and (count := (end - start) // (2 if fault == "cut" else 1)):
                self.server.sent.append(count)
                self.connection.sendfile(file, start, count)
            self.close_connection = fault == "cut"

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@contextmanager
def serving(root, delay=0):
    """Each of `faults` spoils one download: None, cut, short, busy or whole. `sent` has the size of each.

    `interferes` may give a status and headers with which to answer a request. `link` spells a name in a folder's page.
    """
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.delay, server.faults, server.sent = Path(root).resolve(), delay, [], []
        server.refuses, server.url = lambda request: False, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.interferes, server.link = [], lambda request: None, quote
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
