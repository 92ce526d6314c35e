"""As much of the Hugging Face hub as a download needs, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from types import SimpleNamespace


@contextlib.contextmanager
def running_hub(commits):
    """`commits` has a folder for each commit, and the last is main. With `is_silent` it accepts and never answers."""
    hub, closing = SimpleNamespace(commits=commits, fetched=[], is_silent=False), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if hub.is_silent:
                closing.wait()
                return
            asked = re.search(r"/(?:revision|resolve)/([^/?]+)/?([^?]*)", self.path)
            commit = asked and (list(hub.commits)[-1] if asked[1] == "main" else asked[1])
            if commit not in hub.commits or not (hub.commits[commit] / asked[2]).exists():
                self.send_response(404)
                self.send_header(
                    "X-Error-Code", "RevisionNotFound" if asked and commit not in hub.commits else "EntryNotFound"
                )
                self.send_header("X-Repo-Commit", commit)
                self.end_headers()
                return
            folder, file = hub.commits[commit], asked[2]
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            listing = json.dumps({"id": "team/model", "sha": commit, "siblings": files}).encode()
            body = (folder / file).read_bytes() if file else listing
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            if self.command == "GET":
                hub.fetched.append(file)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            closing.set()
            server.shutdown()
