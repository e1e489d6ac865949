"""The HTML report, in Chromium."""

import html
import os
import re
import shutil
import subprocess

import matplotlib.image
import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import INSIGHT, MIB, process, recording, times, with_agent

T = times(np.random.default_rng(0))
HOSTILE = "</code><script>document.title='taken'</script><img src=x onerror=alert(1)>{{7*7}}"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --window-size=1100,1600"
)


@pytest.fixture
def chromium(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on PATH")  # conftest.py makes this a failure in CI
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [program, *FLAGS.split(), *sandbox, f"--user-data-dir={tmp_path / 'profile'}"]
    return lambda *words: subprocess.check_output([*command, *words], text=True, timeout=120)


def big_job():
    """A launcher and 8 ranks of 24 workers, one of which leaks."""
    processes = [process(0, "launcher", pss_anon=200 * MIB)]
    for rank in range(8):
        first = len(processes)
        processes.append(process(first, "rank", rank, 0, pss_anon=200 * MIB))
        for id in range(first + 1, first + 25):
            anon = (200 + id % 9 + 5 * T * (id == 140)) * MIB
            processes.append(process(id, "worker", rank, first, anon=anon, pss_anon=anon))
    for facts, _, _ in processes:
        facts["command"] = HOSTILE
    job = recording(T, *processes, host=HOSTILE)
    job.command = HOSTILE
    return job


@pytest.mark.long
def test_a_page_of_200_processes_is_short_offline_and_shows_text_as_text(chromium, tmp_path):
    page, picture = tmp_path / "report.html", tmp_path / "report.png"
    make_report(big_job()).write_html(page)
    dom = chromium("--dump-dom", f"--screenshot={picture}", page.as_uri())

    assert re.search(r"</style>\s*<header[^>]*>\s*<h1>Verdict: leak</h1>", dom)
    assert "heap in a worker of rank 5 (pid 240)" in dom
    assert f"<code>{html.escape(HOSTILE, quote=False)}</code>" in dom
    tags = re.sub(r'title="[^"]*"', "", dom)
    assert "<script" not in tags
    assert set(re.findall(r'(?:src|href)="?([a-z]+:)', tags)) == {"data:"}
    shown, folded = dom.split("<details>")
    assert (shown.count("<tr") - 1, folded.count("<tr") - 1) == (18, 201)
    assert page.stat().st_size < 2 * MIB

    pixels = (matplotlib.image.imread(picture)[..., :3] * 255).round()
    chart_blue = np.all(pixels == (0x48, 0x78, 0xA8), axis=-1)
    assert chart_blue.sum() > 50_000


@pytest.mark.parametrize("samples", [0, 1, 5])
def test_a_run_with_next_to_nothing_still_gives_a_page(tmp_path, samples):
    make_report(recording(T[:samples], process())).write_html(tmp_path / "report.html")
    assert "<h1>Verdict: inconclusive</h1>" in (tmp_path / "report.html").read_text()


def explained(line):
    job = recording(T, with_agent(in_use=10 * T), agent="explain")
    job.add({"insight": INSIGHT["insight"] | {"texts": {"train.py:1": line}}})
    return make_report(job)


@pytest.mark.parametrize("line", ["kept.append(batch)", HOSTILE, "`a` + ``b``", "x: `y`"])
def test_code_is_shown_as_code_and_as_it_was_written(line):
    page = explained(line)._repr_html_()
    blocks = re.findall(r"<pre><code>([^<]*)</code></pre>", page)
    assert line in map(html.unescape, blocks)
    assert "<code>kept</code>" in page
    assert "`" not in re.sub(r"<code>[^<]*</code>", "", page)


@pytest.mark.long
def test_in_a_notebook_it_is_styled_and_the_notebook_is_not(chromium, tmp_path):
    report = explained(HOSTILE)
    report._recordings[0].ending = {"exited": False, "running": True}
    cells = """<header class=leak><h1>a</h1></header><h2>a</h2><h3>a</h3><h4>a</h4><p class=quiet>
        <code class=command>a</code></p><pre class=hint>a</pre><ul></ul><img>
        <table><tr class=blamed><th>a<td>a</table><details><summary>a</summary></details>"""
    (tmp_path / "notebook.html").write_text(f"""<!DOCTYPE html><body><div id=cells>{cells}</div>
        <template>{report._repr_html_()}</template><div id=output></div><script>
        const styles = () => [document.body, ...cells.querySelectorAll("*")].map(each => {{
            const style = getComputedStyle(each);
            const names = [...style].filter(name => !/origin|block-size|^height/.test(name));
            return names.map(name => style.getPropertyValue(name)).join();
        }}).join();
        document.documentElement.style.overflow = "hidden";
        const before = styles();
        output.append(document.querySelector("template").content);
        document.title = [before == styles(), getComputedStyle(output.querySelector("h1")).color];
        </script>""")
    dom = chromium("--dump-dom", (tmp_path / "notebook.html").as_uri())
    assert "<title>true,rgb(192, 57, 43)</title>" in dom
    assert "<meta" not in dom  # a page reloads itself while its job runs


def test_the_page_shows_in_use_free_and_other(chromium, tmp_path):
    page, picture = tmp_path / "report.html", tmp_path / "report.png"
    make_report(recording(T, with_agent(free=10 * T), agent="on")).write_html(page)
    assert "fragmentation in the main" in chromium("--dump-dom", f"--screenshot={picture}", page)
    pixels = (matplotlib.image.imread(picture)[..., :3] * 255).round()
    assert np.all(pixels == (0xE8, 0xA3, 0x3D), axis=-1).sum() > 20_000  # the free band's orange
