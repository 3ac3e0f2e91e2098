"""Servers of tiny models: two within this process, and `start` for those in a process of their own."""

import pytest
import served_process
from served import build, serving


@pytest.fixture(scope="module")
def model():
    return build()


@pytest.fixture(scope="module")
def client():
    with serving(build()) as client:
        yield client


@pytest.fixture(scope="module")
def caching():
    with serving(build(), megabytes=8, key="sesame") as client:
        yield client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_process.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=served_process.POSITIONS)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started = []

    def start(model, *flags, command=("-m", "anpd", "serve")):
        log = tmp_path_factory.mktemp("server") / "log"
        started.append(served_process.Server([*command, *map(str, flags)], model, log))
        return started[-1]

    yield start
    for server in started:
        server.end()
