"""The real Label Studio on loopback, and an annotator who uses it in Chromium."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from sam3_triton.host.ports import free_ports
from support.servers import wait_for

EMAIL, PASSWORD = "annotator@example.com", "a-long-password"
LEGACY_TOKEN = "0123456789abcdef" * 2


@contextmanager
def running_label_studio(command, folder):
    """Yields its address. It serves the local files under `folder`, and calls nobody else."""
    (port,) = free_ports(1)
    settings = {
        "ML_BLOCK_LOCAL_IP": "false",
        "SSRF_PROTECTION_ENABLED": "false",  # for the bucket, which is on loopback too
        "LOCAL_FILES_SERVING_ENABLED": "true",
        "LOCAL_FILES_DOCUMENT_ROOT": str(folder),
        "LABEL_STUDIO_BASE_DATA_DIR": str(folder / "studio"),
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PYTHONPATH": "",
    }
    flags = ["--no-browser", "--internal-host=127.0.0.1", f"--port={port}"]
    flags += [f"--username={EMAIL}", f"--password={PASSWORD}", f"--user-token={LEGACY_TOKEN}"]
    url, log = f"http://127.0.0.1:{port}", folder / "studio.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "start", *flags, "--enable-legacy-api-token"],
            env=os.environ | settings,
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_up():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False, timeout=60).is_success

    try:
        wait_for(is_up, timeout=1200)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def backend_command(url, key, *flags):
    """`sam3 label-studio` on a free port. Yields its address and process."""
    process = subprocess.Popen(
        [sys.executable, "-m", "sam3_triton", "label-studio", "--port=0", *flags],
        env=os.environ | {"LABEL_STUDIO_URL": url, "LABEL_STUDIO_API_KEY": key},
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            said = ""
            while not (address := re.search(r"is at (http://\S+)\. ", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield address[1], process
        finally:
            process.terminate()


class Studio(httpx.Client):
    def __init__(self, url):
        headers = {"Authorization": f"Token {LEGACY_TOKEN}"}
        super().__init__(base_url=url, headers=headers, timeout=300, trust_env=False)
        self.url = url

    def call(self, method, route, **options):
        reply = self.request(method, f"/api/{route}", **options)
        assert reply.is_success, reply.text[:2000]
        return reply.json()

    def project(self, config):
        return self.call("POST", "projects/", json={"title": "Shapes", "label_config": config})[
            "id"
        ]

    def connect(self, project, backend):
        fields = {"project": project, "url": backend, "title": "SAM 3", "is_interactive": True}
        return self.post("/api/ml/", json=fields)

    def upload(self, project, *paths):
        for path in paths:
            files = {"file": (path.name, path.read_bytes())}
            self.call("POST", f"projects/{project}/import", files=files)

    def add(self, project, *addresses):
        self.call("POST", f"projects/{project}/import", json=[{"image": x} for x in addresses])

    def tasks(self, project):
        params = {"project": project, "fields": "all", "page_size": 1000}
        return sorted(self.call("GET", "tasks/", params=params)["tasks"], key=lambda x: x["id"])

    def prelabel(self, project):
        """As the Data Manager's action does. Gives the tasks."""
        params = {"id": "retrieve_tasks_predictions", "project": project}
        chosen = {"selectedItems": {"all": True, "excluded": []}}
        self.call("POST", "dm/actions", params=params, json=chosen)
        return self.tasks(project)

    def export(self, project, kind="JSON"):
        reply = self.get(f"/api/projects/{project}/export", params={"exportType": kind})
        assert reply.is_success, reply.text[:2000]
        return reply.content


class Annotator:
    def __init__(self, browser, url):
        self.url = url
        context = browser.new_context(viewport={"width": 1500, "height": 1300})
        context.set_default_timeout(120_000)
        # Its pages ask other hosts for fonts, and its server would for tips.
        context.route(lambda x: not x.startswith(url) or "heidi-tips" in x, lambda x: x.abort())
        self.page = page = context.new_page()
        page.goto(f"{url}/user/login/")
        page.fill("#email", EMAIL)
        page.fill("#password", PASSWORD)
        with page.expect_navigation():
            page.press("#password", "Enter")
        self.regions = page.get_by_role("treeitem")

    def open(self, task, size, regions):
        """From the list: a link to the task loads it twice, which can hide its predictions."""
        self.page.goto(f"{self.url}/projects/{task['project']}/data")
        self.page.wait_for_load_state("networkidle")
        rows = self.page.locator(".lsf-table-row")
        rows.nth(task["inner_id"] - 1).get_by_text(str(task["id"]), exact=True).first.click()
        self.size = size
        self.page.locator(".konvajs-content canvas").first.wait_for()
        self.expect_regions(regions)
        picture = self.page.locator("img[alt=image]").first
        wait_for(lambda: picture.evaluate("x => [x.naturalWidth, x.naturalHeight]") == list(size))

    def expect_regions(self, count):
        wait_for(lambda: self.regions.count() == count, timeout=120)

    def delete(self, label):
        """The first region that has this label."""
        before = self.regions.count()
        self.regions.filter(has_text=label).first.click()
        self.page.keyboard.press("Backspace")
        self.expect_regions(before - 1)

    def choose(self, label, listing):
        self.page.locator(".lsf-label", has_text=label).nth(listing).click()

    def click(self, label, x, y, positive=True):
        self._take_smart_tool(0, label)
        with self.page.expect_response("**/interactive-annotating*"):
            if not positive:
                self.page.keyboard.down("Alt")
            self.page.mouse.click(*self._on_screen(x, y))
            self.page.keyboard.up("Alt")

    def box(self, label, x, y, w, h):
        self._take_smart_tool(1, label)
        with self.page.expect_response("**/interactive-annotating*"):
            self.drag((x, y), (x + w, y + h))

    def drag(self, start, end):
        mouse = self.page.mouse
        mouse.move(*self._on_screen(*start))
        mouse.down()
        mouse.move(*self._on_screen(*end), steps=4)
        mouse.up()

    def accept(self):
        self.page.locator(".lsf-auto-accept__spinner").wait_for(state="detached")
        self.page.get_by_test_id("bottombar-accept-suggestions-button").click()

    def submit(self):
        with self.page.expect_response(lambda x: "/annotations" in x.url and x.status == 201):
            self.page.get_by_role("button", name="Submit current annotation").click()

    def _take_smart_tool(self, index, label):
        self.page.get_by_role("checkbox", name="Auto-Annotation").check(force=True)
        self.page.locator(".lsf-tool:has(.lsf-toolbar__smart)").hover()
        self.page.locator(".lsf-toolbar__smart > div").nth(index).click()
        self.choose(label, 1 + index)

    def _on_screen(self, x, y):
        place = self.page.locator("img[alt=image]").first.bounding_box()
        scale = place["width"] / self.size[0]
        return place["x"] + x * scale, place["y"] + y * scale
