"""The password of the server that `serve` starts: where it is kept, and the links that log a browser in."""

import hmac
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

LOOPBACK = ("127.0.0.1", "localhost", "::1")
ENTRANCE = "/enter/"
_LINK_SECONDS = 24 * 3600


def new_password() -> str:
    return f"h5press:{secrets.token_hex()}"


def password_file(port: int) -> Path:
    from prefect.settings import get_current_settings

    return Path(get_current_settings().home) / f"h5press-{port}.password"


def kept_password(port: int) -> str:
    """The same after a restart, so that runs and browsers stay logged in, unless others could have read it."""
    path = password_file(port)
    with suppress(FileNotFoundError):
        if not path.stat().st_mode & 0o077 and (password := path.read_text().strip()):
            return password
        path.unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{(password := new_password())}\n")
    return password


@contextmanager
def logged_in(api_url: str) -> Iterator[str | None]:
    """Points Prefect at a server. If this user's `serve` started it, gives its password, which is then used."""
    from prefect import settings

    address, password = urlsplit(api_url), None
    given = settings.get_current_settings().api.auth_string
    if address.hostname in LOOPBACK and address.port:
        with suppress(FileNotFoundError):
            password = password_file(address.port).read_text().strip()
    password = password if not given or given.get_secret_value() == password else None
    updates: Any = {settings.PREFECT_API_URL: api_url}
    with settings.temporary_settings(updates | ({settings.PREFECT_API_AUTH_STRING: password} if password else {})):
        yield password


def _signed(password: str, expiry: str) -> str:
    return f"{expiry}.{hmac.digest(password.encode(), expiry.encode(), 'sha256')[:16].hex()}"


def entrance(address: str, password: str | None) -> str:
    """Where links into the UI start. Logs keep them, so they hold no password, and last for a day."""
    return f"{address}{ENTRANCE}{_signed(password, str(int(time.time()) + _LINK_SECONDS))}" if password else address


def is_valid(token: str, password: str) -> bool:
    expiry = token.partition(".")[0]
    return token.isascii() and hmac.compare_digest(token, _signed(password, expiry)) and int(expiry) > time.time()
