"""A mock of W&B's server on loopback, with as much of its API as a run uses."""

import collections
import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
VIEWER = {"id": "u", "entity": "team", "username": "me", "flags": "{}"}


class WandbServer(ThreadingHTTPServer):
    """Answers the wandb library's requests, and keeps what it is sent for a test to look at."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: The path and the body of every request.
        self.requests = []
        #: Each run's settings, by its id.
        self.runs = {}
        #: Each run's history as lines of JSON, by its id.
        self.histories = collections.defaultdict(list)
        #: The exit code of each run that was closed.
        self.exit_codes = []

    def answer(self, path, body):
        """Return the response to a request, which streams a run's files or is a GraphQL query."""
        self.requests.append((path, body))
        if path.endswith("file_stream"):
            self._receive_stream(run_id=path.split("/")[-2], body=body)
            return {}

        query = body.get("query", "")
        variables = body.get("variables") or {}
        if "upsertBucket" in query:
            return {"data": {"upsertBucket": {"bucket": self._upsert_run(variables)}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": PROJECT | {"bucket": self._resume_status(variables["name"])}}}
        return {"data": {"viewer": VIEWER}}

    def _receive_stream(self, run_id, body):
        chunk = body.get("files", {}).get("wandb-history.jsonl")
        if chunk:
            self.histories[run_id][chunk["offset"] :] = chunk["content"]
        if "exitcode" in body:
            self.exit_codes.append(body["exitcode"])

    def _upsert_run(self, variables):
        """Create or update a run, which W&B's API calls a bucket, and describe it."""
        run_id = variables.get("name") or variables["id"]
        settings = self.runs.setdefault(run_id, {})
        settings.update({key: value for key, value in variables.items() if value})
        return {"id": run_id, "name": run_id, "project": PROJECT, "historyLineCount": len(self.histories[run_id])}

    def _resume_status(self, run_id):
        """Describe where a run has got to, or return None if there is no such run."""
        history = self.histories[run_id]
        if run_id not in self.runs:
            return None
        return {
            "id": run_id,
            "name": run_id,
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "summaryMetrics": history[-1] if history else "{}",
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self._respond(json.loads(self._read_content()))

    def do_PUT(self):
        self._respond({"file": self._read_content().decode(errors="replace")})

    do_GET = do_PUT

    def log_message(self, *_):
        """Keep quiet, since the tests check standard error."""

    def _read_content(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            return gzip.decompress(content)
        return content

    def _respond(self, body):
        answer = json.dumps(self.server.answer(self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)
