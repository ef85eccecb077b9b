"""Socket and token setup. It imports no web framework or model, so errors are reported early."""

import errno
import ipaddress
import re
import socket
from collections.abc import Sequence

from eovsam.errors import InputError

REQUIRED_MODULES = ("cachetools", "fastapi", "fastapi_offline", "python_multipart", "uvicorn")


def is_loopback(host: str) -> bool:
    """Check whether a host is reachable only from this machine, without a DNS lookup.

    Args:
        host: A host name or an IP address.

    Returns:
        Whether it is "localhost" or a loopback address.
    """
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def create_listener(host: str, ports: Sequence[int]) -> socket.socket:
    """Create a listening TCP socket on the first free port.

    Args:
        host: The host name, IPv4 address or IPv6 address to bind.
        ports: The ports to try, in order. 0 lets the operating system choose.

    Returns:
        The socket. The caller closes it.

    Raises:
        InputError: If `host` cannot be bound, or all `ports` are in use.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(f"Cannot listen on --host {host}: {error.strerror}") from error
        else:
            # Otherwise Nagle's algorithm delays a response body by 40 ms, until its headers' ACK.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return listener
    raise InputError(f"Port {ports[-1]} is in use. Specify another with --port.")


def get_listener_url(listener: socket.socket) -> str:
    """Get the URL at which a local client reaches a socket.

    Args:
        listener: A listening TCP socket.

    Returns:
        `http://host:port`, with a wildcard address replaced by the loopback address.
    """
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def check_token(token: str | None) -> None:
    """Validate the length and character set of a bearer token.

    Args:
        token: The token, or None for no authentication.

    Raises:
        InputError: If it is invalid. The message omits the token, which is a secret.
    """
    if token and not re.fullmatch(r"[\w.~+/=-]{16,}", token, re.ASCII):
        raise InputError(
            "--token (or EOVSAM_TOKEN) must have 16 or more characters, each an ASCII letter, "
            "a digit, or one of - _ . ~ + / ="
        )
