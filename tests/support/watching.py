"""What an operator watches a run with: a webhook's receiver, and the dashboard."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from commands import until


class Receiver(ThreadingHTTPServer):
    """It answers with `status`, and not at all while `answering` is clear."""

    def __init__(self):
        self.alerts, self.tries, self.status, self.answering = [], 0, 204, threading.Event()
        self.answering.set()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/hooks/s3cret"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def heard(self):
        return [(alert["alert"], *alert["clients"]) for alert in self.alerts]

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        alert, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        self.server.tries += 1
        self.server.answering.wait()
        self.server.alerts += [alert] * (status == 204)
        self.send_response_only(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()


def fetch(address, **options):
    try:
        with build_opener(ProxyHandler({})).open(Request(address, **options), timeout=60) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def start_dashboard(commands, options="run"):
    command = commands.hedgerow(f"dashboard {options}")
    until(lambda: command.output.endswith("\n"))
    assert command.output.startswith("http://127.0.0.1:"), command.output
    return command, command.output.strip()


def headlines(page):
    """Each question at the top of the page, with its answer and its remark."""
    found = re.findall(r"<dt>(.*?)</dt><dd.*?>(.*?)</dd><dd>(.*?)</dd>", page)
    return {question: [re.sub("<.*?>", "", text) for text in texts] for question, *texts in found}
