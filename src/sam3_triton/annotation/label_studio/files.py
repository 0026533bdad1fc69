"""Fetching a task's picture: through Label Studio, or from a host that was named."""

import base64
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import quote, unquote_to_bytes

import httpx

from sam3_triton.annotation.label_studio.tokens import Token
from sam3_triton.errors import InvalidImage, InvalidInput, ServerUnavailable
from sam3_triton.limits import Limits

URL_VARIABLE = "LABEL_STUDIO_URL"
_SECONDS = 30.0  # for one file
_CHECK_SECONDS = 1.0  # Label Studio waits 3 for the answer that this is part of
_REDIRECTS = 5
_STORAGE_ROUTES = r"(tasks|projects)/\d+/(presign|resolve)/?$"
# Anyone who can import a task writes its address, so no other route is called in our user's name.
_FILE_ROUTES = rf"data/|storage-data/|{_STORAGE_ROUTES}"
# Whoever adds a storage to a project chooses its host, so only the clouds' own need no naming.
_CLOUD_HOSTS = re.compile(
    r"([\w.-]+\.)?s3(-fips|-accelerate)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d+)?"
    r"\.amazonaws\.com(\.cn)?|([\w.-]+\.)?storage\.googleapis\.com|\w+\.blob\.core\.windows\.net"
)


class Files:
    """Safe across threads."""

    def __init__(
        self, url: str, key: str, hosts: Iterable[str] = (), max_bytes: int = Limits.max_bytes
    ) -> None:
        self.hosts = frozenset(map(_named_host, hosts))
        self.studio = _base(url) if url.strip() else None
        self._public: httpx.URL | None = None
        self._max_bytes = max_bytes
        self._http = httpx.Client(
            headers={"Accept-Encoding": "identity"},
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),  # they ignore ports
            verify=httpx.create_ssl_context(),
            trust_env=False,  # a proxy would see the token
        )
        self._token = Token(key, self.studio or httpx.URL(), self._http)

    def close(self) -> None:
        self._http.close()

    def note_public_address(self, url: object) -> None:
        """What Label Studio calls itself. Its files are still fetched from our own address."""
        with suppress(InvalidInput):
            self._public = _base(str(url))

    def check_token(self) -> None:
        """Raises if Label Studio refuses it. One that is slow or away proves nothing."""
        with suppress(httpx.HTTPError, ServerUnavailable):
            self._as_user(self._own("api/current-user/whoami"), _CHECK_SECONDS).close()

    def read(self, address: str, task: object) -> bytes:
        address = address.strip()
        if address.startswith("data:"):
            return self._inline(address)
        deadline, signed = time.monotonic() + _SECONDS, False
        with _naming(address):
            url = self._locate(address, task)
            for _ in range(1 + _REDIRECTS):
                with closing(self._get(url, signed)) as reply:
                    if not reply.has_redirect_location:
                        return self._body(reply, deadline)
                    signed = self._is_route(url, _STORAGE_ROUTES)
                    url = url.join(reply.headers["location"])
            raise InvalidImage(f"it is redirected more than {_REDIRECTS} times")

    def _locate(self, address: str, task: object) -> httpx.URL:
        if re.match(r"https?://|//", address, re.IGNORECASE):
            url = (self.studio or httpx.URL("https://localhost")).join(address)
            path = (self._public and _below(url, self._public)) or ""
            elsewhere = self.studio and _below(url, self.studio) is None
            return self._own(path) if elsewhere and re.match(_FILE_ROUTES, path) else url
        if re.match(r"(s3s?|gs|azure-\w+)://", address):
            uri = base64.urlsafe_b64encode(address.encode()).decode()
            return self._own(f"tasks/{quote(str(task), safe='')}/presign/?fileuri={uri}")
        if re.match(r"[\w+.-]+:", address):
            raise InvalidImage("this kind of address is not read")
        if address.startswith("upload/"):  # where Label Studio keeps its uploads in a bucket
            return self._own(f"storage-data/uploaded/?filepath={quote(address)}")
        return self._own(address.removeprefix(self._own("").path).removeprefix("/"))

    def _own(self, path: str) -> httpx.URL:
        if self.studio is None:
            raise InvalidInput(f"{URL_VARIABLE} is not set: give it Label Studio's address")
        return self.studio.join(f"./{path}")

    def _is_route(self, url: httpx.URL, routes: str) -> bool:
        if self.studio is None or _below(url, self.studio) is None or ".." in url.path.split("/"):
            return False
        return bool(re.match(routes, url.path.removeprefix(self.studio.path)))

    def _get(self, url: httpx.URL, signed: bool) -> httpx.Response:
        if self._is_route(url, _FILE_ROUTES):
            return self._as_user(url, _SECONDS)
        ours = self.studio is not None and _origin(url) == _origin(self.studio)
        is_named = {(url.host, None), _origin(url)[1:]} & self.hosts
        if not (ours or is_named or (signed and _is_cloud(url))):
            host = url.netloc.decode()
            what = "holds the project's storage" if signed else f"is not {URL_VARIABLE}"
            raise InvalidImage(
                f"{url.scheme}://{host} {what}; to fetch from it, add --allow-host {host}"
            )
        return self._send(url, "", _SECONDS)

    def _as_user(self, url: httpx.URL, timeout: float) -> httpx.Response:
        header = self._token.header(timeout)
        reply = self._send(url, header, timeout)
        if reply.status_code == 401 and self._token.is_personal:
            reply.close()
            reply = self._send(url, self._token.header(timeout, refused=header), timeout)
        if reply.status_code == 401:
            reply.close()
            raise self._token.refusal()
        return reply

    def _send(self, url: httpx.URL, authorization: str, timeout: float) -> httpx.Response:
        headers = {"Authorization": authorization} if authorization else {}
        request = self._http.build_request("GET", url, headers=headers, timeout=timeout)
        return self._http.send(request, stream=True)

    def _body(self, reply: httpx.Response, deadline: float) -> bytes:
        if reply.status_code != 200:
            raise InvalidImage(_refusal(reply))
        self._check_length(int(reply.headers.get("content-length", 0)))
        data = bytearray()
        for chunk in reply.iter_raw():
            data += chunk
            self._check_length(len(data))
            if time.monotonic() > deadline:
                raise InvalidImage(f"it did not arrive within {_SECONDS:.0f} s")
        return bytes(data)

    def _inline(self, address: str) -> bytes:
        kind, _, text = address.partition(",")
        data = unquote_to_bytes(text)
        try:
            data = base64.b64decode(data) if kind.endswith(";base64") else data
        except ValueError as error:
            raise InvalidImage(f"the image in the task's data is damaged: {error}") from None
        self._check_length(len(data))
        return data

    def _check_length(self, length: int) -> None:
        if length > self._max_bytes:
            raise InvalidImage(f"it has more than the limit of {self._max_bytes:,} bytes")


def shown(address: str) -> str:
    """For messages: without a password or a signature."""
    if address.startswith("data:"):
        return "the image in the task's data"
    return re.sub(r"(?<=//)[^/]*@|\?(?!d=|filepath=).*", "", address)[:300]


@contextmanager
def _naming(address: str) -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        cause = f"{error.request.url.netloc.decode()} gave no whole answer ({error})"
        raise InvalidImage(f"cannot fetch {shown(address)}: {cause}") from None
    except (InvalidInput, httpx.InvalidURL, UnicodeError) as error:
        raise InvalidImage(f"cannot fetch {shown(address)}: {error}") from None


def _refusal(reply: httpx.Response) -> str:
    status, path = reply.status_code, reply.url.path
    cause = f"{reply.url.netloc.decode()} answered {status}"
    if "/data/local-files" in path and status == 403:
        return f"{cause}; Label Studio needs LOCAL_FILES_SERVING_ENABLED=true"
    if "/data/local-files" in path and status == 404:
        return f"{cause}: the file is missing, or its folder is no project's local storage"
    # For an upload that it does not know, Label Studio fails.
    if status in (403, 404) or (status == 500 and "/data/upload/" in path):
        return f"{cause}: the file is missing, or may not be read"
    return cause


def _base(text: str) -> httpx.URL:
    """With a closing slash, so that routes can be joined to it."""
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text.strip().rstrip("/") + "/")
        if url.scheme in ("http", "https") and url.host and not (url.query or url.userinfo):
            return url
    raise InvalidInput(f"{URL_VARIABLE} is {shown(text)!r}; write it as http://localhost:8080")


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80)


def _is_cloud(url: httpx.URL) -> bool:
    return _origin(url) == ("https", url.host, 443) and bool(_CLOUD_HOSTS.fullmatch(url.host))


def _below(url: httpx.URL, base: httpx.URL) -> str | None:
    """The rest of `url`, if it starts with `base`."""
    if _origin(url) == _origin(base) and url.raw_path.startswith(base.raw_path):
        return url.raw_path.removeprefix(base.raw_path).decode()
    return None


def _named_host(text: str) -> tuple[str, int | None]:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text if "://" in text else f"any://{text}")
        if re.fullmatch(r"[\w.:-]+", url.host) and url.raw_path == b"/" and not url.userinfo:
            return (url.host, url.port) if url.scheme == "any" else _origin(url)[1:]
    raise InvalidInput(f"--allow-host is {shown(text)!r}; write HOST or HOST:PORT")
