import base64

import httpx
import pytest
from support.annotation import LEGACY, PERSONAL
from support.scenes import SCENE

from sam3_triton.annotation.label_studio.files import Files
from sam3_triton.errors import AuthenticationError, InvalidImage, InvalidInput
from sam3_triton.host.ports import free_ports

UPLOAD, PICTURE = "/data/upload/1/a.png", SCENE.read_bytes()


def assert_told_nothing(host):
    assert host.requests
    assert not any("secret" in str(x.headers) or x.headers["Authorization"] for x in host.requests)


@pytest.mark.parametrize("key", [LEGACY, PERSONAL, f"Token {LEGACY}\n"])
@pytest.mark.parametrize("prefix", ["", "/tools/studio"])
def test_each_kind_of_address_is_read_with_either_token(studio, elsewhere, key, prefix):
    studio.prefix = prefix
    studio.files["/data/local-files/?d=é 1.png"] = PICTURE
    studio.files["/storage-data/uploaded/?filepath=upload/1/b.png"] = PICTURE
    files = Files(studio.url + prefix, key, [elsewhere.host])
    files.note_public_address("https://studio.example")
    for address in [
        *(UPLOAD, prefix + UPLOAD, studio.url + prefix + UPLOAD, f"https://studio.example{UPLOAD}"),
        *("/data/local-files/?d=%C3%A9%201.png", "/data/local-files/?d=é 1.png", "upload/1/b.png"),
        *("s3://bucket/a b?.png", "gs://bucket/a.png", "azure-blob://bucket/a.png"),
        f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}",
    ]:
        assert files.read(address, 1) == PICTURE, address
    assert all(request.path.startswith(prefix) for request in studio.requests)
    assert_told_nothing(elsewhere)


def test_a_personal_token_is_exchanged_again_only_when_it_lapses(studio):
    files = Files(studio.url, PERSONAL)
    for studio.access in ("first", "first", "second", "second"):
        assert files.read(UPLOAD, 1) == PICTURE
    assert [request.command for request in studio.requests].count("POST") == 2


@pytest.mark.parametrize("key", ["wrong-secret", "wrong.web.secret", ""])
def test_a_wrong_token_is_named_and_not_shown(studio, key):
    with pytest.raises(AuthenticationError, match="LABEL_STUDIO_API_KEY") as caught:
        Files(studio.url, key).read(UPLOAD, 1)
    assert "secret" not in str(caught.value)


def test_other_hosts_are_asked_only_if_named_and_never_get_the_token(studio, elsewhere):
    studio.files["/data/moved"] = 302, b"", {"Location": f"{elsewhere.url}{UPLOAD}"}
    addresses = [
        *(f"{elsewhere.url}{UPLOAD}", f"//{elsewhere.host}{UPLOAD}", "/data/moved"),
        "s3://bucket/a.png",
        f"{elsewhere.url.upper()}/{studio.url}{UPLOAD}",
    ]
    for hosts in ([], [studio.host], ["pictures.example"]):
        files = Files(studio.url, LEGACY, hosts)
        for address in [*addresses, f"{studio.url}@{elsewhere.host}{UPLOAD}"]:
            with pytest.raises(InvalidImage, match=f"add --allow-host {elsewhere.host}"):
                files.read(address, 1)
    assert not elsewhere.requests
    for host in (elsewhere.host, elsewhere.url, "127.0.0.1"):
        files = Files(studio.url, LEGACY, [host])
        assert all(files.read(address, 1) == PICTURE for address in addresses)
    assert_told_nothing(elsewhere)


@pytest.mark.parametrize(
    ("storage", "is_read"),
    [
        ("https://my.bucket.s3.amazonaws.com", True),
        ("https://s3.eu-west-1.amazonaws.com", True),
        ("https://bucket.s3.dualstack.us-gov-west-1.amazonaws.com", True),
        ("https://storage.googleapis.com", True),
        ("https://account.blob.core.windows.net", True),
        ("http://storage.googleapis.com", False),
        ("https://storage.googleapis.com:9000", False),
        ("https://s3.amazonaws.com.example", False),
        ("https://s3-1.eu-west-1.elb.amazonaws.com", False),
        ("https://minio.example", False),
    ],
)
def test_only_a_clouds_signed_address_needs_no_naming(studio, monkeypatch, storage, is_read):
    """Nothing leaves this process but the calls to our own stand-in."""
    send, asked = httpx.HTTPTransport.handle_request, []

    def as_cloud(transport, request):
        if request.url.netloc.decode() == studio.host:
            return send(transport, request)
        asked.append(request)
        return httpx.Response(200, stream=httpx.ByteStream(PICTURE))

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", as_cloud)
    studio.storage, files = storage, Files(studio.url, LEGACY)
    with pytest.raises(InvalidImage, match="add --allow-host"):
        files.read(f"{storage}/a.png", 1)  # Label Studio has not signed this one
    if is_read:
        assert files.read("s3://bucket/a.png", 1) == PICTURE
    else:
        with pytest.raises(InvalidImage, match=r"project's storage; .* add --allow-host"):
            files.read("s3://bucket/a.png", 1)
    assert len(asked) == is_read
    assert not any({"authorization", "cookie"} & set(request.headers) for request in asked)


def test_a_proxy_does_not_get_the_token(studio, elsewhere, monkeypatch):
    for name, value in [("http_proxy", elsewhere.url), ("no_proxy", "")]:
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
    assert Files(studio.url, LEGACY).read(UPLOAD, 1) == PICTURE
    assert not elsewhere.requests


@pytest.mark.parametrize("route", ["/api/users/", "/data/../api/users/", "/data/%2e%2e/api/users/"])
def test_a_task_cannot_call_other_routes_with_the_token(studio, route):
    with pytest.raises(InvalidImage, match="answered 401"):
        Files(studio.url, LEGACY).read(route, 1)
    assert_told_nothing(studio)


@pytest.mark.parametrize(
    ("address", "reply", "cause"),
    [
        ("/data/upload/1/b.png", (500, {}), "b.png: .* the file is missing"),
        ("/data/local-files/?d=b.png", (404, {}), "d=b.png: .* no project's local storage"),
        ("/data/local-files/?d=b.png", (403, {}), "LOCAL_FILES_SERVING_ENABLED=true"),
        ("/data/a?Signature=secret", (403, {}), "fetch /data/a: .* answered 403"),
        ("/data/a", (302, b"", {"Location": "/data/a"}), "redirected more than 5 times"),
        ("/data/a", (200, b"", {"Content-Length": 10**12}), "limit of 1,000 bytes"),
        ("/data/a", (200, bytes(1001), {"Content-Length": None}), "limit of 1,000 bytes"),
        ("/data/a", (200, b"ab", {"Content-Length": 3}), "gave no whole answer"),
        (SCENE.as_uri(), None, "this kind of address is not read"),
        (str(SCENE), None, "answered 401"),
        ("http://[", None, "cannot fetch"),
        ("data:image/png;base64,A", None, "in the task's data is damaged"),
    ],
)
def test_what_cannot_be_fetched_is_named(studio, address, reply, cause):
    studio.files[address] = reply
    with pytest.raises(InvalidImage, match=cause) as caught:
        Files(studio.url, LEGACY, max_bytes=1000).read(address, 1)
    assert "secret" not in str(caught.value)


def test_a_label_studio_that_is_away_or_not_named():
    away = f"127.0.0.1:{free_ports(1)[0]}"
    files = Files(f"http://{away}", PERSONAL)
    files.check_token()
    with pytest.raises(InvalidImage, match=f"{away} gave no whole answer"):
        files.read(UPLOAD, 1)
    with pytest.raises(InvalidImage, match="LABEL_STUDIO_URL is not set"):
        Files("", LEGACY).read(UPLOAD, 1)


@pytest.mark.parametrize(
    ("url", "key", "host", "cause"),
    [
        ("localhost:8080", "", "a", "LABEL_STUDIO_URL is 'localhost:8080'"),
        ("http://me:secret@localhost", "", "a", "LABEL_STUDIO_URL is 'http://localhost'"),
        ("", "two secrets", "a", "LABEL_STUDIO_API_KEY must be"),
        *(("", "", host, "write HOST or HOST:PORT") for host in ("*", "a/b", "", "a,b")),
    ],
)
def test_bad_settings_are_refused(url, key, host, cause):
    with pytest.raises(InvalidInput, match=cause):
        Files(url, key, [host])
