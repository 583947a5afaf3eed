"""A mock W&B server on loopback, which handles the requests that the real client makes to log a run."""

import contextlib
import gzip
import http.server
import json
import threading
import urllib.parse
from dataclasses import dataclass, field


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    @property
    def config(self):
        return {key: setting["value"] for key, setting in json.loads(self.fields["config"]).items()}

    def read_tables(self):
        """Return the rows of each table in the summary, as dictionaries, by the table's key."""
        tables = {}
        for key, value in self.summary.items():
            if isinstance(value, dict) and value.get("_type") == "table-file":
                table = json.loads(self.files[value["path"]])
                tables[key] = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
        return tables


class WandbServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.deleted_ids = set()
        self.upsert_count = 0

    def list_runs(self, job_type):
        return [run for run in self.runs.values() if run.fields["jobType"] == job_type]

    def run_query(self, query, variables):
        if "UpsertBucket" in query:
            self.upsert_count += 1
            run_id = variables.get("name") or variables["id"]
            run = self.runs.setdefault(run_id, StoredRun())
            run.fields |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "project", "name": run.fields["project"], "entity": {"id": "team", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            bucket = run and {
                "id": variables["name"],
                "name": variables["name"],
                "config": run.fields["config"],
                "summaryMetrics": json.dumps(run.summary),
                "historyLineCount": len(run.history),
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"id": "project", "name": variables["project"], "bucket": bucket}}
        if "CreateRunFiles" in query:
            base_url = f"{self.url}/upload/{variables['run']}"
            files = [{"name": name, "uploadUrl": f"{base_url}/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "user", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read_body()
        if self.path.endswith("/graphql"):
            request = json.loads(body)
            variables = request.get("variables") or {}
            if "UpsertBucket" in request["query"] and variables.get("name") in self.server.deleted_ids:
                message = f"run {variables['name']} was previously created and deleted; try a new run id"
                return self._respond({"errors": [{"message": message}]}, 409)
            return self._respond({"data": self.server.run_query(request["query"], variables)})
        if self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            files = json.loads(body).get("files", {})
            if chunk := files.get("wandb-history.jsonl"):
                run.history[chunk["offset"] :] = map(json.loads, chunk["content"])
            if chunk := files.get("wandb-summary.json"):
                run.summary = json.loads(chunk["content"][-1])
        return self._respond({})

    def do_PUT(self):
        _, _, run_id, name = urllib.parse.unquote(self.path).split("/", 3)
        self.server.runs[run_id].files[name] = self._read_body()
        self._respond({})

    def _read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _respond(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_wandb():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
