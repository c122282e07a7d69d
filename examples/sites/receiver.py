"""Prints each alert that a webhook posts, to stand in for your chat service: python receiver.py 127.0.0.1:9093"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        print(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"], flush=True)
        self.send_response_only(204)
        self.end_headers()


host, port = sys.argv[1].split(":")
HTTPServer((host, int(port)), Receiver).serve_forever()
