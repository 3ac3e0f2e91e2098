"""Many clients at once."""

import functools
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from served import ask, build, schema, serving, text, turns

REQUESTS = [
    {"max_tokens": 200},
    {"temperature": 0.7, "seed": 1, "max_tokens": 150, "logprobs": True, "top_logprobs": 2},
    {"temperature": 1.3, "seed": 2, "top_p": 0.8, "stop": ["ab", "e"], "frequency_penalty": 1},
    schema({"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 5, "maxItems": 5}) | {"max_tokens": 99},
    {"messages": turns("a long one " * 60), "prediction": {"type": "content", "content": "anything"}},
    {"temperature": 1, "seed": 3, "n": 3, "max_tokens": 80},
]


def figures(client):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(str(client.base_url.copy_with(path="/metrics"))) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return {" ".join([x.name, *x.labels.values()]): x.value for family in families for x in family.samples}


def choices(client, options, stream=False):
    return [(x.index, x.message.content, x.logprobs, x.finish_reason) for x in ask(client, stream, **options).choices]


def fail(client):
    with pytest.raises(openai.BadRequestError):
        ask(client, **schema({"const": 1111}), extra_body={"generation_config": '{"no_repeat_ngram_size": 1}'})


def hang_up(client):
    with client.chat.completions.create(model="m", messages=turns("a"), stream=True, n=2, temperature=1) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)


@pytest.mark.parametrize("megabytes", [0, 8])
def test_each_request_gets_its_own_answer_while_others_fail_or_hang_up(megabytes):
    with serving(build(), parallel=1) as client:
        alone = [choices(client, options) for options in REQUESTS]
        passes = figures(client)["anpd_passes_total"]
    with serving(build(), megabytes) as client, ThreadPoolExecutor(16) as pool:
        answers = pool.map(functools.partial(choices, client), REQUESTS * 2)
        for trouble in [pool.submit(trouble, client) for trouble in (fail, hang_up) * 2]:
            trouble.result()
        assert list(answers) == alone * 2
        assert any(figures(client)["anpd_answers_running"] == 0 for _ in range(1000))
        seen = figures(client)
    assert [seen[f"anpd_requests_total {word}"] for word in ("answered", "failed", "abandoned")] == [12, 2, 2]
    assert seen["anpd_passes_total"] < 1.5 * passes and seen["anpd_answers_waiting"] == 0
    assert 0 < seen["anpd_accepted_tokens_total"] < seen["anpd_drafted_tokens_total"]
    assert seen["anpd_generated_tokens_total"] > 1200 and seen["anpd_first_token_seconds_count"] == 16
    assert 0 < seen["anpd_cached_tokens_total"] < seen["anpd_prompt_tokens_total"]


def test_a_short_question_does_not_wait_for_a_long_answer_or_for_many_choices(client):
    wanted, before = text(client), figures(client)["anpd_requests_total answered"]
    with client.chat.completions.create(model="m", messages=turns("a"), stream=True, n=4, temperature=1) as chunks:
        assert len({next(chunks).choices[0].index for _ in range(40)}) == 4
        assert text(client) == wanted
        seen = figures(client)
        assert seen["anpd_requests_total answered"] == before + 1 and seen["anpd_answers_running"] == 4


def test_the_first_of_several_choices_is_the_seeds_own_answer(client):
    options = {"temperature": 1, "seed": 5}
    first, *others = (choice.message.content for choice in ask(client, n=3, **options).choices)
    assert first == text(client, **options) and len({first, *others}) == 3


def test_a_model_that_cannot_share_a_pass_is_named_at_the_start(warned):
    with serving(build("bloom")) as client, ThreadPoolExecutor(3) as pool:
        assert any("requests take turns" in message and "chain mode" in message for message in warned())
        assert set(pool.map(lambda _: text(client), range(3))) == {text(client)}
