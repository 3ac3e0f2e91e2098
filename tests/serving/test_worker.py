"""How requests reuse the prompt cache."""

import openai
import pytest
from served import PROMPT, ask, both_ways, build, schema, serving, slowly, text, turns


def cached(client, stream=False, **options):
    answer = ask(client, stream, **options)
    return answer.choices[0].message.content, answer.usage.prompt_tokens_details.cached_tokens


@both_ways
def test_the_longest_common_prefix_is_reused_within_one_key(client, caching, stream):
    key = {"prompt_cache_key": f"prefix {stream}"}
    first = text(client)
    later, edited = turns("one and two", first, "more"), turns("one and six")
    assert cached(caching, stream, **key) == (first, 0)
    assert cached(caching, stream, **key, messages=edited) == (text(client, messages=edited), len("user:one and "))
    assert cached(caching, stream, **key, messages=later) == (text(client, messages=later), len(PROMPT) + 29)
    assert cached(caching, stream, **key) == (first, len(PROMPT) - 1)
    assert cached(caching, stream, prompt_cache_key=f"other {stream}") == cached(client, stream) == (first, 0)


def test_a_request_that_is_abandoned_or_fails_leaves_the_cache_right(client, caching):
    options = {"prompt_cache_key": "rough", "messages": turns("one and two", text(client), "more")}
    ask(caching, prompt_cache_key="rough")
    impossible = {"generation_config": '{"no_repeat_ngram_size": 1}'}
    with pytest.raises(openai.BadRequestError, match="no_repeat_ngram_size"):
        ask(caching, **options, **schema({"const": 1111}), extra_body=impossible)
    assert cached(caching, **options) == (text(client, **options), len(f"{PROMPT};user:more;assistant:") + 29)
    with caching.chat.completions.create(model="m", stream=True, n=100, temperature=1, **options) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    answer, reused = cached(caching, **options)
    assert answer == text(client, **options) and reused > len(PROMPT) + 29


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_windows_and_recurrent_layers_are_reused_too(name):
    model = build(name)
    with serving(build(name), megabytes=8) as client:
        first = slowly(model)[0]
        assert [cached(client), cached(client)] == [(first, 0), (first, len(PROMPT) - 1)]
        expected = slowly(model, f"{PROMPT}{first};user:more;assistant:")[0]
        assert cached(client, messages=turns("one and two", first, "more")) == (expected, len(PROMPT) + 29)
