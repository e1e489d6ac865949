"""Loopback sources of credentials that count their lookups."""

import datetime
import http.server
import json
import sys
import threading
import time
import urllib.parse
from pathlib import Path

from testbed.loopback import LoopbackServer


def in_iso(seconds_from_now):
    moment = time.time() + seconds_from_now
    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).isoformat()


class CredentialServer(LoopbackServer):
    """Speaks as a container's agent, the instance metadata service, STS and SSO.

    Lookup number n gives the key `key-n`. `before_reply` may block, or return a status to fail by,
    or for STS and SSO a status, a code and a message.
    """

    def __init__(self, lifetime=3600):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lifetime = lifetime
        self.expiries = {}
        self.sts_requests = []  # each one's form, with its Authorization header
        self.before_reply = lambda: None
        self._lock = threading.Lock()

    @property
    def lookups(self):
        return len(self.expiries)

    def issue(self):
        with self._lock:
            number = self.lookups + 1
            self.expiries[f"key-{number}"] = time.time() + self.lifetime
        return {
            "AccessKeyId": f"key-{number}",
            "SecretAccessKey": f"looked-up-secret-{number}",
            "Token": f"looked-up-token-{number}",
            "Expiration": in_iso(self.lifetime),
        }


def _xml(**elements):
    return "".join(f"<{name}>{value}</{name}>" for name, value in elements.items())


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.command == "PUT" or self.path.endswith("security-credentials/"):
            status, body = 200, b"name"
        elif self.path.startswith("/federation/"):
            return self._answer_as_sso()
        elif status := self.server.before_reply():
            body = b"no"
        else:
            status, body = 200, json.dumps(self.server.issue()).encode()
        self._send(status, body)

    do_PUT = do_GET

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        form = dict(urllib.parse.parse_qsl(text), Authorization=self.headers["Authorization"])
        self.server.sts_requests.append(form)
        if failure := self.server.before_reply():
            status, code, message = failure
            error = _xml(Error=_xml(Code=code, Message=message))
            return self._send(status, _xml(ErrorResponse=error).encode())
        keys = self.server.issue()
        credentials = _xml(Credentials=_xml(SessionToken=keys.pop("Token"), **keys))
        self._send(200, _xml(Response=_xml(**{f"{form['Action']}Result": credentials})).encode())

    def _answer_as_sso(self):
        if failure := self.server.before_reply():
            status, code, message = failure
            return self._send(status, json.dumps({"__type": code, "message": message}).encode())
        keys = self.server.issue()
        credentials = {
            "accessKeyId": keys["AccessKeyId"],
            "secretAccessKey": keys["SecretAccessKey"],
            "sessionToken": keys["Token"],
            "expiration": int((time.time() + self.server.lifetime) * 1000),
        }
        self._send(200, json.dumps({"roleCredentials": credentials}).encode())

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def write_process_profile(folder, access_key, secret_key, lifetime):
    """A config file whose `credential_process` adds a line to the returned file at each run."""
    folder = Path(folder)
    runs, script = folder / "runs", folder / "credentials.py"
    runs.touch()
    script.write_text(
        "import datetime as d, json\n"
        f"open({str(runs)!r}, 'a').write('run\\n')\n"
        f"expiry = d.datetime.now(d.timezone.utc) + d.timedelta(seconds={lifetime})\n"
        f"print(json.dumps(dict(Version=1, AccessKeyId={access_key!r},"
        f" SecretAccessKey={secret_key!r}, Expiration=expiry.isoformat())))\n"
    )
    config = folder / "config"
    config.write_text(f"[default]\ncredential_process = {sys.executable} -S {script}\n")
    return config, runs
