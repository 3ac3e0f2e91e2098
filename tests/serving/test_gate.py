"""The API key, the Host header, and the limit on open requests."""

import socket

import openai
import pytest
from served import CHAT, ask, build, refused, send, serving, turns


def test_the_key_guards_all_but_health(caching):
    stranger = caching.with_options(api_key="sesam")
    for request in (stranger.models.list, lambda: ask(stranger)):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            request()
    assert stranger.get(str(caching.base_url.copy_with(path="/health")), cast_to=object) == {"status": "ok"}


@pytest.mark.parametrize("host", ["elsewhere.invalid", "localhost.invalid:80", "127.0.0.1.invalid", "a b"])
def test_a_foreign_host_is_refused_unless_a_key_guards_the_server(client, caching, host):
    assert "--allow-host" in refused(client, CHAT, {"messages": turns("a"), "max_tokens": 1}, Host=host)
    assert send(caching, "/v1/models", Host=host, Authorization="Bearer sesame")[0] == 200


@pytest.mark.parametrize(
    "host",
    ["localhost:8000", "LOCALHOST", "a.localhost", "127.0.0.1", "[::1]:80", "192.0.2.1:80", socket.gethostname()],
)
def test_addresses_and_local_names_need_no_flag(client, host):
    assert send(client, "/v1/models", Host=host)[0] == 200


def test_an_allowed_host_is_answered():
    with serving(build(), hosts=["Proxy.invalid", "*.team.invalid"]) as client:
        hosts = "proxy.invalid:443", "a.team.invalid", "a.proxy.invalid"
        assert [send(client, "/v1/models", Host=host)[0] for host in hosts] == [200, 200, 400]


def test_open_requests_are_limited_and_a_closed_one_frees_its_share(client, monkeypatch):
    monkeypatch.setattr("anpd.serving.gate._MOST_OPEN_BYTES", 50_000)  # That is room for one small request.
    body = {"messages": turns("a"), "max_tokens": 1}
    with client.chat.completions.create(model="m", messages=turns("a"), n=128, stream=True):
        assert "Ask again later" in refused(client, CHAT, body, 429)
        assert send(client, "/health")[0] == 200
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(client)
        assert int(refusal.value.response.headers["Retry-After"]) > 0
    assert any(send(client, CHAT, body)[0] == 200 for _ in range(1000))
