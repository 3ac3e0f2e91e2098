"""Clients that keep the server waiting, or that do not speak HTTP."""

import contextlib
import json
import socket
import time

import pytest
from served import strictly, text

HEAD = b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


@contextlib.contextmanager
def connected(client):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", client.base_url.port))
        yield connection


def received(connection):
    """Everything up to the end of the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1 << 16):
            data += part
    return data


@pytest.fixture
def impatient(client, monkeypatch):
    monkeypatch.setattr("anpd.serving.connection._PATIENCE", 0.2)
    return client


@pytest.mark.parametrize("start", [b"", HEAD[:30], HEAD % 100 + b"{"], ids=["nothing", "headers", "body"])
def test_a_client_that_never_finishes_its_request_is_dropped(impatient, start):
    with connected(impatient) as connection:
        connection.sendall(start)
        assert received(connection) == b""


def test_a_client_that_does_not_read_is_dropped_and_holds_nobody_up(impatient):
    # The stream repeats the metadata three times, which is more than the system's buffers hold.
    body = json.dumps({"input": "a", "max_output_tokens": 1, "stream": True, "metadata": {"a": "a" * 4_000_000}})
    with connected(impatient) as connection:
        connection.sendall(HEAD % len(body) + body.encode())
        assert len(text(impatient)) == 30
        with pytest.raises(ConnectionError):
            for _ in range(600):
                time.sleep(0.05)
                connection.sendall(b"\r\n")


def test_a_client_that_waits_for_the_model_is_not_dropped(impatient, monkeypatch):
    monkeypatch.setattr("anpd.serving.worker.log", lambda _: time.sleep(1))
    assert len(text(impatient.copy(default_headers={"Connection": "close"}))) == 30


def test_what_is_not_http_is_refused_in_json(client):
    with connected(client) as connection:
        connection.sendall(b"hello\r\n\r\n")
        head, _, body = received(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400") and "not valid HTTP" in strictly(body)["error"]["message"]
