"""An MCP server with one tool, `lookup`, that notes each call in a file.

Its arguments are where it hangs ("nowhere", "start" or "call"), that file, and anything else.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOL = {
    "name": "lookup",
    "description": "Looks a word up.",
    "inputSchema": {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]},
}


def answer(request, hangs, log):
    """Return the response to a request, or None if it gets none."""
    method, result = request.get("method"), {}
    if method in ("initialize", "tools/call"):
        with Path(log).open("a") as file:
            file.write(f"{method}\n")
    if "id" not in request or method == {"start": "initialize", "call": "tools/call"}.get(hangs):
        return None
    if method == "initialize":
        result = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "words", "version": "1"},
        }
    elif method == "tools/list":
        result = {"tools": [TOOL]}
    elif method == "tools/call":
        result = {"content": [{"type": "text", "text": "a small cat"}]}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})


def http_handler(hangs, log):
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = answer(request, hangs, log)
            if body is None and "id" in request:
                self.rfile.read()  # This returns when the client closes the connection.
                Path(f"{log}.closed").touch()
                return
            self.send_response(200 if body else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body or "")))
            self.end_headers()
            self.wfile.write((body or "").encode())

    return Handler


SECRET = "swordfish"


class Server:
    """Gives the address or command of a server, and says what that has heard."""

    def __init__(self, transport, folder):
        self.transport, self._log, self._started = transport, folder / "requests", []
        self._log.touch()
        self.was_closed = Path(f"{self._log}.closed").exists

    def settings(self, hangs):
        if self.transport == "stdio":
            return {
                "command": sys.executable,
                "args": ["-S", __file__, hangs, str(self._log), SECRET],
            }
        server = ThreadingHTTPServer(("127.0.0.1", 0), http_handler(hangs, self._log))
        self._started.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return {"url": f"http://127.0.0.1:{server.server_port}/{SECRET}"}

    def heard(self, method):
        return self._log.read_text().count(method)

    def close(self):
        for server in self._started:
            server.shutdown()
            server.server_close()


if __name__ == "__main__":
    for line in sys.stdin:
        if response := answer(json.loads(line), *sys.argv[1:3]):
            print(response, flush=True)
    if sys.argv[1] == "start" or "tools/call" in Path(sys.argv[2]).read_text():
        Path(f"{sys.argv[2]}.closed").touch()
