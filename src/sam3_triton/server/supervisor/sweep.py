"""Freeing the shared memory that clients have left registered."""

from contextlib import suppress

import httpx

from sam3_triton.host import keys
from sam3_triton.host.ports import LOOPBACK
from sam3_triton.protocol.claims import claim_path, lapsed_claims


def sweep_regions(grpc_port: int, triton_http_port: int, admin_key: str) -> None:
    if not (lapsed := set(lapsed_claims(grpc_port))):
        return
    triton = httpx.Client(
        base_url=f"http://{LOOPBACK}:{triton_http_port}/v2",
        headers={keys.ADMIN_KEY: admin_key},
        timeout=1,
        trust_env=False,
        verify=False,  # plain HTTP: spare the time to load certificates
    )
    with suppress(httpx.HTTPError, OSError), triton:
        for kind in ("systemsharedmemory", "cudasharedmemory"):
            status = triton.get(f"/{kind}/status")
            for name in (region["name"] for region in status.json()) if status.is_success else ():
                claim = claim_path(grpc_port, name)
                # Triton refuses while a request still refers to the region.
                if claim in lapsed and triton.post(f"/{kind}/region/{name}/unregister").is_error:
                    lapsed.remove(claim)
        for claim in lapsed:
            claim.unlink(missing_ok=True)
