import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import typer.main
import yaml
from PIL import Image
from support import tracks
from support.scenes import ROOT, SCENE
from support.servers import metric, serve, triton_process, wait_for

from sam3_triton import Client, InvalidInput, ServerUnavailable
from sam3_triton.cli.main import build_app
from sam3_triton.host.ports import free_ports

DEPLOY = ROOT / "deploy"
RESOURCES = [
    resource
    for name in yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    for resource in yaml.safe_load_all((DEPLOY / name).read_text())
]


@contextmanager
def nginx(folder, replicas):
    """The shipped configuration, with only its addresses and temporary folders changed."""
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("nginx is not installed (on Debian: apt-get install nginx-light)")
    grpc, http = (f"127.0.0.1:{port}" for port in free_ports(2))
    changes = {"127.0.0.1:8001": grpc, "127.0.0.1:8000": http}
    changes["/tmp/"] = f"{folder}/"
    for number, (its_grpc, its_http) in enumerate(replicas, 1):
        changes[f"127.0.0.1:8{number}01 "] = f"{its_grpc} "
        changes[f"127.0.0.1:8{number}00 "] = f"{its_http.removeprefix('http://')} "
    for path in (DEPLOY / "nginx").iterdir():
        text = re.sub("|".join(changes), lambda found: changes[found[0]], path.read_text())
        (folder / path.name).write_text(text)
    # In one process, as this user: workers started by root could not reach the folder.
    options = "daemon off; master_process off;"
    with subprocess.Popen(
        [program, "-e", "stderr", "-c", folder / "nginx.conf", "-g", options]
    ) as process:
        try:
            wait_for((folder / "nginx.pid").exists)
            yield grpc, f"http://{http}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def doomed():
    with serve("--checkpoint=demo", "--device=cpu") as replica:
        yield replica


def test_a_stream_through_nginx_stays_on_one_replica(server, doomed, tmp_path, caplog):
    steps = tracks.steps_of("drift", clicked=True)[:4]
    with nginx(tmp_path, [(each.grpc, each.http) for each in (server, doomed)]) as urls:
        for url in urls:
            with Client(url) as client, client.track() as stream:
                first, *_, last = stream.steps(steps)
            tracks.assert_same_objects(first, last, "drift", (0, 3))
    assert "lost the stream" not in caplog.text


def test_nothing_is_lost_through_nginx_when_a_replica_is_killed(server, doomed, tmp_path, connect):
    count, photos = 80, tmp_path / "photos"
    photos.mkdir()
    for number in range(count):  # each of its own width, to tell the answers apart
        Image.open(SCENE).resize((600 + number, 480)).save(photos / f"{number}.bmp")

    def answered(replica):
        return metric(replica, "sam3_requests", outcome="ok")

    with (
        nginx(tmp_path, [(each.grpc, each.http) for each in (doomed, server)]) as (grpc, http),
        Client(grpc) as streamer,
    ):
        steps = tracks.steps_of("drift", clicked=True)
        streams = [streamer.track(max_objects=4) for _ in range(2)]
        seen = [stream.step(steps[0].frame, add=steps[0].add) for stream in streams]
        wait_for(lambda: metric(doomed, "sam3_tracking", kind="objects"))
        before, doomed_before = answered(server), answered(doomed)
        command = ["label", photos, "--prompt=circle", "--output", tmp_path / "out", "--url", grpc]
        with subprocess.Popen([sys.executable, "-m", "sam3_triton", *command, "--review=0"]) as run:
            enough = before + doomed_before + count * 0.4
            wait_for(lambda: answered(doomed) + answered(server) >= enough, 300)
            shares = answered(doomed) - doomed_before, answered(server) - before
            triton_process(doomed).kill()
            doomed.process.kill()
        assert run.returncode == 0
        assert min(shares) > 0, "one connection's calls must reach both replicas"
        assert sum(shares) < count, "the kill came too late to show anything"

        for stream, first in zip(streams, seen, strict=True):
            with stream:
                tracks.assert_same_objects(first, stream.step(steps[2].frame), "drift", (0, 2))
        for _ in range(3):
            assert len(connect(http).segment(prompt="ring").json()["detections"]) == 3
        with Client(grpc) as client:
            assert len(client.segment(SCENE.read_bytes() + bytes(5_000_000), "ring")) == 3
            with pytest.raises(InvalidInput, match="the image is empty"):
                client.segment(b"", "ring")

    coco = json.loads((tmp_path / "out" / "annotations.json").read_text())
    assert sorted(image["width"] for image in coco["images"]) == list(range(600, 600 + count))
    for image in coco["images"]:
        assert sum(entry["image_id"] == image["id"] for entry in coco["annotations"]) == 3


def test_with_no_replica_left_callers_are_told_to_retry(tmp_path, connect):
    gone = [(f"127.0.0.1:{port}",) * 2 for port in free_ports(2)]
    with nginx(tmp_path, gone) as (grpc, http), Client(grpc, retries=0) as client:
        with pytest.raises(ServerUnavailable, match="no replica answered"):
            client.segment(SCENE, "ring")
        reply = connect(http).segment(prompt="ring")
        assert (reply.status_code, reply.json()) == (503, {"error": "no replica answered"})


def test_the_manifests_fit_kubernetes_schemas():
    kubernetes = pytest.importorskip("kubernetes_validate")
    for resource in RESOURCES:
        assert kubernetes.validate(resource, "1.33", strict=True)


def test_the_manifests_use_what_the_server_has(server, http):
    (container,) = RESOURCES[0]["spec"]["template"]["spec"]["containers"]
    name, *flags = container["args"]
    typer.main.get_command(build_app()).commands[name].make_context(name, flags)
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert http.get(container[probe]["httpGet"]["path"]).is_success
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert RESOURCES[-1]["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    http.segment(prompt="circle")
    for series in re.findall(r"nv_\w+", rule["metricsQuery"]):
        assert metric(server, series, model="pipeline") > 0


def test_the_balancer_listens_on_loopback_but_in_a_pod():
    def listening(paths):
        texts = "".join(path.read_text() for path in paths)
        return sorted(re.findall(r"^ *listen ([^ ;]+)", texts, re.MULTILINE))

    assert listening((DEPLOY / "nginx").iterdir()) == ["127.0.0.1:8000", "127.0.0.1:8001"]
    (mounted,) = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["configMapGenerator"]
    assert listening(DEPLOY / name for name in mounted["files"]) == ["8000", "8001"]
