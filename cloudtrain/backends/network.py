"""Where an address leads, and whether a request that failed can have arrived."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    """Whether it is this machine for certain, whatever a name server says."""
    try:
        return _host(url) == "localhost" or ipaddress.ip_address(_host(url)).is_loopback
    except ValueError:
        return False


def means_this_machine(url: str) -> bool:
    return is_loopback(url) or _host(url).endswith(".localhost")


def never_sent(error: BaseException | None) -> bool:
    """Whether an error of `requests` came before the request left, so that no job can exist."""
    from urllib3.exceptions import ConnectTimeoutError

    reason = getattr(error.args[0], "reason", None) if error and error.args else None
    # A refused connection and an unknown host are of this class too.
    return isinstance(reason, ConnectTimeoutError) or "CERTIFICATE_VERIFY_FAILED" in str(reason)


def _host(url: str) -> str:
    return urlsplit(url if "//" in url else f"//{url}").hostname or ""
