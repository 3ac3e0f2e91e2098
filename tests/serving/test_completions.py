"""Chat completions and completions, through OpenAI's client."""

import json

import openai
import pytest
import torch
from served import END, POSITIONS, PROMPT, ask, both_ways, slowly, text, turns

from anpd.batching.task import seed_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the older completions


@both_ways
def test_a_temperature_samples_from_all_tokens_and_none_keeps_the_default(client, model, stream):
    torch.manual_seed(5)
    assert slowly(model, temperature=2)[0] == text(client, stream, temperature=2, seed=5)
    assert text(client, stream, temperature=2, seed=5) != text(client, stream, temperature=2, seed=6)
    greedy = slowly(model)[0]
    assert text(client, stream) == text(client, stream, temperature=0) == greedy
    for narrow in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0}):
        assert text(client, stream, temperature=2, extra_body=narrow) == greedy


@both_ways
@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-1, 0.5)])
def test_penalties_subtract_for_uses_in_the_answer(client, model, stream, frequency, presence):
    found = text(client, stream, frequency_penalty=frequency, presence_penalty=presence)
    assert found == slowly(model, frequency=frequency, presence=presence)[0] != slowly(model)[0]


@both_ways
def test_a_stop_string_is_left_out_and_a_near_miss_is_not(client, stream):
    whole = text(client)
    stop = whole[9:13]
    choice = ask(client, stream, stop=["\n", stop], logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    choice = ask(client, stream, stop=[stop + "\n", whole[-3:] + "\n"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole, "length")


@both_ways
def test_n_gives_that_many_draws(client, model, stream):
    answer = ask(client, stream, n=3, temperature=1, seed=2)
    expected = [(i, torch.manual_seed(seed_for(2, i)) and slowly(model, temperature=1)[0]) for i in range(3)]
    assert [(choice.index, choice.message.content) for choice in answer.choices] == expected
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT), 90)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0


@both_ways
def test_logprobs_are_the_models(client, model, stream):
    entries = ask(client, stream, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    answer, rows = slowly(model)
    assert b"".join(bytes(entry.bytes) for entry in entries) == answer.encode()
    for entry, row in zip(entries, rows, strict=True):
        values, ids = row.topk(3)
        assert entry.logprob == pytest.approx(values[0].item(), abs=1e-3)
        assert [top.token for top in entry.top_logprobs] == list(map(chr, ids.tolist()))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)


def test_a_stream_ends_with_done_and_one_that_fails_says_why(client):
    options = {"model": "m", "messages": turns("a"), "max_tokens": 3, "stream": True}
    with client.chat.completions.with_streaming_response.create(**options) as response:
        assert response.read().endswith(b"\n\ndata: [DONE]\n\n")
    with pytest.raises(openai.APIError, match="rules out every token"):
        settings = {"eos_token_id": list(range(END + 1)), "min_new_tokens": 2, "do_sample": True}
        list(client.chat.completions.create(**options, extra_body={"generation_config": json.dumps(settings)}))


def test_with_no_limit_an_answer_runs_to_the_last_position(client):
    answer = ask(client, max_tokens=None, messages=turns("a" * 800))
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (POSITIONS, "length")


@both_ways
@pytest.mark.parametrize("echo", [False, True])
def test_completions_take_several_prompts_and_give_an_echo_or_logprobs(client, model, stream, echo):
    options = {"prompt": ["ab", list(b"cde")], "n": 2, "max_tokens": 5, "echo": echo, "logprobs": None if echo else 1}
    answer = client.completions.create(model="m", stream=stream, **options)
    choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    for index, prompt in enumerate(["ab", "ab", "cde", "cde"]):
        own, (expected, rows) = [choice for choice in choices if choice.index == index], slowly(model, prompt, 5)
        assert "".join(choice.text for choice in own) == prompt * echo + expected
        if not echo:
            logprobs = [value for choice in own for value in choice.logprobs.token_logprobs]
            assert logprobs == pytest.approx([row.max().item() for row in rows], abs=1e-3)
