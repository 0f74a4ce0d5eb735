"""HTTP downloads, with retries, and the policy applied at every hop."""

from __future__ import annotations

import socket
import time
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from mmproc.errors import PolicyError, SourceError
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.http_client import proxy_for, shared_client
from mmproc.media.sources.transfer import Transfer
from mmproc.retries import backoff, is_transient, retry_after

_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some versions of Python count these as global. The second is Azure's address for a machine's own host.
_INTERNAL_IPV4 = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))

_MAX_REDIRECTS = 10
_RETRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 0.1, 1.0  # pauses in seconds
_HEADERS = {"User-Agent": "mmproc", "Accept": "*/*", "Accept-Encoding": "identity"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
# S3 gives "aws-chunked" for an object that was uploaded in pieces, although it sends the plain bytes.
_PLAIN_ENCODINGS = ("", "identity", "aws-chunked")


class _TransientError(SourceError):
    """Worth another try, after at least `pause` seconds."""

    pause = 0.0


class Download(Transfer):
    """The fetching of one http or https URL."""

    def fetch(self, url: str) -> Encoded:
        try:
            return self._fetch_with_retries(httpx.URL(url))
        except _TransientError as error:
            raise SourceError(str(error)) from None
        except httpx.TimeoutException:
            raise self.timed_out() from None
        except (httpx.InvalidURL, UnicodeError):
            raise SourceError("the URL is malformed") from None
        except httpx.ConnectError as error:
            raise SourceError(f"the download failed ({error})") from None

    def _fetch_with_retries(self, url: httpx.URL) -> Encoded:
        for usual_pause in backoff(_RETRIES, _FIRST_PAUSE, _LONGEST_PAUSE, growth=4):
            try:
                return self._follow_redirects(url)
            except _TransientError as error:
                pause = max(usual_pause, error.pause)
                if pause >= self.seconds_left():
                    raise
                time.sleep(pause)
        return self._follow_redirects(url)

    def _follow_redirects(self, url: httpx.URL) -> Encoded:
        cookies = httpx.Cookies()  # these last for one chain of redirects
        for _ in range(_MAX_REDIRECTS + 1):
            try:
                with closing(self._send(url, cookies)) as response:
                    if not response.has_redirect_location:
                        _check_status(response)
                        _check_encoding(response)
                        return self.collect(
                            response.iter_bytes(), int(response.headers.get("Content-Length", 0))
                        )
                    cookies.extract_cookies(response)
                    url = url.join(response.headers["Location"])
            except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                raise _TransientError("the connection broke before the whole file came") from None
        raise SourceError(f"more than {_MAX_REDIRECTS} redirects")

    def _send(self, url: httpx.URL, cookies: httpx.Cookies) -> httpx.Response:
        if url.scheme not in _DEFAULT_PORTS or not url.host:
            raise SourceError("the URL, or a redirect from it, is not an http or https address")
        port = url.port or _DEFAULT_PORTS[url.scheme]
        self.policy.check_host(url.host, port)
        if self.seconds_left() == 0:
            raise self.timed_out()
        longest_silence = httpx.Timeout(min(self.seconds_left(), max(15, self.seconds / 4)))
        request = httpx.Request(
            "GET", url, headers=_HEADERS, cookies=cookies, extensions={"timeout": longest_silence.as_dict()}
        )
        proxy = proxy_for(url.scheme, url.host, port)
        if self.policy.allow_private_addresses:
            return shared_client(proxy).send(request, stream=True)
        if proxy is not None:
            raise PolicyError(
                "a proxy hides the address connected to, so MediaPolicy.allow_private_addresses=False "
                "cannot be kept; name the host in NO_PROXY, or use MediaPolicy.allowed_hosts instead"
            )
        return _send_to_public_address(request, port)


def _send_to_public_address(request: httpx.Request, port: int) -> httpx.Response:
    """Connect to an address that was checked, and still ask for the host, and its certificate, by name."""
    host = request.url.raw_host.decode()
    # Connections are pooled by address, and one whose certificate was for this name must serve no other.
    client = shared_client(pooled=False)

    def send(address: str) -> httpx.Response:
        url = request.url.copy_with(host=address)
        extensions = {**request.extensions, "sni_hostname": host}
        pinned = httpx.Request("GET", url, headers=request.headers, extensions=extensions)
        response = client.send(pinned, stream=True)
        response.request = request  # its cookies belong to the name
        return response

    *earlier, last = public_addresses(host, port)
    for address in earlier:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return send(address)
    return send(last)


def public_addresses(host: str, port: int) -> list[str]:
    """Look a host up, and refuse it unless all its addresses are public.

    The caller must connect to one of these, since a second lookup may give another answer. The resolver also
    turns spellings such as "0x7f.1" into the usual one.
    """
    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in answers))
    if not all(map(is_public, addresses)):
        raise PolicyError(
            f"the host {host} has a private, loopback or link-local address "
            "(MediaPolicy.allow_private_addresses)"
        )
    return addresses


def is_public(text: str) -> bool:
    """Whether an IP address is of a host on the internet. An IPv6 form of an IPv4 address counts as that."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        inner = inner or address.ipv4_mapped or address.sixtofour
        if inner is None:
            return address in _GLOBAL_IPV6 and address.is_global
        address = inner
    is_internal = address.is_multicast or any(address in network for network in _INTERNAL_IPV4)
    return address.is_global and not is_internal


def _check_status(response: httpx.Response) -> None:
    status = response.status_code
    message = f"the server answered HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if is_transient(status):
        error = _TransientError(message)
        error.pause = retry_after(response.headers)
        raise error
    if not response.is_success or status == httpx.codes.PARTIAL_CONTENT:
        raise SourceError(message)


def _check_encoding(response: httpx.Response) -> None:
    """One layer of gzip grows a chunk a thousandfold at most. Other encodings have no such bound."""
    names = (name.strip() for name in response.headers.get("Content-Encoding", "").lower().split(","))
    if [name for name in names if name not in _PLAIN_ENCODINGS] not in ([], ["gzip"], ["deflate"]):
        raise SourceError("the server used a Content-Encoding that was not asked for")
