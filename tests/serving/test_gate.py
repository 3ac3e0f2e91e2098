"""The API key."""

import openai
import pytest
from served import ask


def test_the_key_guards_all_but_health(caching):
    stranger = caching.with_options(api_key="sesam")
    for request in (stranger.models.list, lambda: ask(stranger)):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            request()
    assert stranger.get(str(caching.base_url.copy_with(path="/health")), cast_to=object) == {"status": "ok"}
