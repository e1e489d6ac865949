"""Azurite, fake-gcs-server, nginx, Prometheus and tinyproxy on loopback, as `make` installs them.

`settings(endpoint)` gives the variables that send a client there, and `new_root()` an empty place.
"""

import base64
import email.utils
import hmac
import json
import os
import re
import ssl
import typing
import urllib.error
import urllib.parse
import urllib.request
import uuid
from pathlib import Path

from testbed.environment import AZURE_ACCOUNT, AZURE_KEY, azure_connection_string
from testbed.servers import Process


class Emulator(Process):
    def _send(self, method, path, headers, body=None):
        context = self.certificates and ssl.create_default_context(cafile=self.certificates.ca)
        request = urllib.request.Request(self.endpoint + path, body, headers, method=method)
        urllib.request.urlopen(request, timeout=60, context=context).close()


class Azurite(Emulator):
    """With certificates it takes tokens too."""

    installed_as, needs = "azurite/node_modules/.bin/azurite-blob", "npm"
    variables: typing.ClassVar = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}

    def command(self):
        command = [self.program(), "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        if self.certificates:
            folder = self.certificates.folder
            command += ["--cert", folder / "public.crt", "--key", folder / "private.key"]
            command += ["--oauth", "basic"]
        return [*command, "--silent"]

    def settings(self, endpoint=None):
        text = azure_connection_string(endpoint or self.endpoint)
        return {"AZURE_STORAGE_CONNECTION_STRING": text}

    def new_root(self):
        name = f"c-{uuid.uuid4().hex[:12]}"
        path = f"/{AZURE_ACCOUNT}/{name}"
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-12-02"}
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{AZURE_ACCOUNT}{path}"]
        signed = "\n".join([*lines, "restype:container"]).encode()
        signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed, "sha256"))
        headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{signature.decode()}"
        self._send("PUT", f"{path}?restype=container", headers)
        return f"az://{name}/"


class FakeGcs(Emulator):
    installed_as, needs = "fake-gcs-server/*/vendor/fake-gcs-server/bin/fake-gcs-server*", "pip"

    def command(self):
        place = ["-scheme", "http", "-host", "127.0.0.1", "-port", str(self.port)]
        names = ["-public-host", f"127.0.0.1:{self.port}", "-external-url", self.endpoint]
        return [self.program(), *place, *names, "-backend", "memory", "-log-level", "error"]

    def version(self):
        return Path(__file__).with_name("fake-gcs-server.txt").read_text()

    def settings(self, endpoint=None):
        return {"STORAGE_EMULATOR_HOST": endpoint or self.endpoint}

    def new_root(self):
        name = f"b-{uuid.uuid4().hex[:12]}"
        body = json.dumps({"name": name}).encode()
        self._send("POST", "/storage/v1/b", {"Content-Type": "application/json"}, body)
        return f"gs://{name}/"


class Nginx(Emulator):
    """Serves `files`. Under /no-ranges/ and /no-etag/ it serves them too, but without those."""

    installed_as, needs = "nginx/sbin/nginx", "micromamba"

    def command(self):
        self.files = self.folder / "files"
        self.files.mkdir(exist_ok=True)
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temporary = "".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(f"""
            {"" if os.getuid() else "user root root;"}
            daemon off; master_process off; pid {self.folder}/pid; events {{}}
            http {{
                access_log off; keepalive_requests 1000000; {temporary}
                server {{
                    listen 127.0.0.1:{self.port}; root {self.files};
                    location /no-ranges/ {{ alias {self.files}/; max_ranges 0; }}
                    location /no-etag/ {{ alias {self.files}/; etag off; }}
                }}
            }}""")
        return [self.program(), "-e", "stderr", "-p", self.folder, "-c", self.folder / "nginx.conf"]

    def settings(self, endpoint=None):
        return {}


class Prometheus(Emulator):
    """Scrapes `target`, a loopback address that is set before it starts."""

    installed_as, needs = "prometheus/bin/prometheus", "micromamba"

    def command(self):
        # The interval is also the longest that a scrape may take, on a machine that may be busy.
        scrape = {"job_name": "node", "scrape_interval": "4s"}
        scrape["static_configs"] = [{"targets": [self.target]}]
        (self.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        return [
            *(self.program(), f"--config.file={self.folder}/prometheus.yml"),
            f"--storage.tsdb.path={self.folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]

    def query(self, expression):
        """The values, or none while it is starting."""
        url = f"{self.endpoint}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url, timeout=60) as reply:
                return [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]
        except urllib.error.HTTPError as error:
            assert error.code == 503, error.read()
            return []


class Tinyproxy(Emulator):
    """A forward proxy that asks for a password, and leads only to this machine."""

    installed_as, needs = "tinyproxy/usr/bin/tinyproxy", "apt-get"
    password = "dummy-proxy-password"

    def command(self):
        (self.folder / "hosts").write_text("^127\\.0\\.0\\.1$\n")
        (self.folder / "tinyproxy.conf").write_text(
            f"Listen 127.0.0.1\nPort {self.port}\nMaxClients 512\nLogLevel Connect\n"
            f'BasicAuth user {self.password}\nFilter "{self.folder}/hosts"\nFilterDefaultDeny Yes\n'
        )
        return [self.program(), "-d", "-c", self.folder / "tinyproxy.conf"]

    def settings(self, endpoint=None):
        url = f"http://user:{self.password}@127.0.0.1:{self.port}"
        return {"HTTP_PROXY": url, "HTTPS_PROXY": url}

    def requests(self):
        """The method and target of each request so far."""
        log = (self.folder / "server.log").read_text(errors="replace")
        return re.findall(r"Request \(file descriptor \d+\): (\S+) (\S+)", log)
