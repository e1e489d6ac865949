import ast
import re
import subprocess
import sys
from pathlib import Path

import safeclient

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {
    "typing_extensions": "typing-extensions",
    "azure": "azure-identity",
    "google": "google-auth",
    "prometheus_client": "prometheus-client",
    "pytorch_lightning": "pytorch-lightning",
    "streaming": "mosaicml-streaming",
    "zlib_ng": "zlib-ng",
}


def loaded_by(code):
    script = f"import sys, safeclient; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_package_loads_what_is_asked_for(tmp_path):
    heavy = {"boto3", "botocore", "numpy", "matplotlib", "scipy", "torch", "rich"}
    assert not heavy & loaded_by("safeclient.NotFoundError")
    assert not heavy & loaded_by(f"safeclient.Cache({str(tmp_path)!r}, '1mb')")
    assert heavy & loaded_by("safeclient.S3Fetcher") == {"boto3", "botocore"}
    assert all(getattr(safeclient, name) for name in safeclient.__all__)
    assert set(safeclient.__all__) <= set(dir(safeclient))


def test_every_package_that_we_import_is_declared():
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    project = (ROOT / "pyproject.toml").read_text()
    for_users = project[project.index("dependencies = [") : project.index("\ndemo = ")]
    ours = {"safeclient", "_safeclient_agent", "_safeclient_startup"}
    declared = set(re.findall(r'"([\w-]+)', for_users)) | ours
    assert {DISTRIBUTIONS.get(name, name) for name in packages} - declared == set()


def test_a_name_may_first_be_used_at_exit_or_beside_a_fork(scripted):
    at_exit = "import atexit; atexit.register(lambda: safeclient.S3Fetcher().put('s3://b/k', b'x'))"
    loaded_by(at_exit)
    assert [request.body for request in scripted.requests] == [b"x"]
    beside_a_fork = """
import os, signal, sys, threading, safeclient
importing = threading.Event()
sys.addaudithook(lambda event, args: event == "import" and args[0] == "boto3" and importing.set())
threading.Thread(target=lambda: safeclient.S3Fetcher).start()
importing.wait()
if not os.fork():
    signal.alarm(30)
    os._exit(not safeclient.S3Fetcher)
sys.exit(os.wait()[1])
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", beside_a_fork], check=True, timeout=90)
