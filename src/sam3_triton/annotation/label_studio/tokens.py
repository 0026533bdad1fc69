"""The two kinds of token: a legacy one is sent as it is, and a personal one is exchanged."""

import re
import threading

import httpx

from sam3_triton.errors import AuthenticationError, InvalidInput, ServerUnavailable

KEY_VARIABLE = "LABEL_STUDIO_API_KEY"


class Token:
    def __init__(self, key: str, studio: httpx.URL, http: httpx.Client) -> None:
        self._key = re.sub(r"^(Token|Bearer) +", "", key.strip())  # as copied from a curl example
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InvalidInput(f"{KEY_VARIABLE} must be ASCII, with no spaces")
        self._studio, self._http = studio, http
        self.is_personal = self._key.count(".") == 2  # a JSON web token
        self._access = ""
        self._lock = threading.Lock()

    def header(self, timeout: float, refused: str = "") -> str:
        """The value of Authorization. An access token lasts minutes: give one that has lapsed."""
        if not self.is_personal:
            return self._key and f"Token {self._key}"
        with self._lock:
            if self._access in ("", refused):
                self._access = f"Bearer {self._exchange(timeout)}"
            return self._access

    def refusal(self) -> AuthenticationError:
        if not self._key:
            return AuthenticationError(f"Label Studio needs a token: set {KEY_VARIABLE}")
        kind = "personal" if self.is_personal else "legacy"
        return AuthenticationError(
            f"Label Studio refused the token in {KEY_VARIABLE}: it is wrong or revoked, or {kind} "
            "tokens are off. Make a personal access token under Account & Settings"
        )

    def _exchange(self, timeout: float) -> str:
        route = self._studio.join("api/token/refresh/")
        reply = self._http.post(route, json={"refresh": self._key}, timeout=timeout)
        if reply.status_code in (400, 401, 403):
            raise self.refusal()
        try:
            return str(reply.json()["access"])
        except (ValueError, KeyError, TypeError):
            raise ServerUnavailable(
                f"{route} answered {reply.status_code} with no access token; "
                "is Label Studio at that address?"
            ) from None
