"""The keys and values that are kept between requests."""

import pytest
import torch
import zoo

from anpd.frontend.prompt_cache import PromptCache


@torch.no_grad()
def test_the_cache_stays_within_its_bytes_by_dropping_the_least_recently_used():
    def keep(ids):
        cache.keep(None, ids, model(torch.tensor([ids]), use_cache=True)[zoo.CACHE])
        assert cache.size <= 6000

    model = zoo.build(dtype=torch.float32)
    cache = PromptCache(6000, model.config)  # A token takes 264 bytes.
    keep([1] * 10)
    keep([2] * 10)
    cache.find(None, [1] * 11)
    keep([3] * 10)
    keep([4] * 30)
    assert [cache.find(None, [token] * 11)[1] for token in (1, 2, 3, 4)] == [10, 0, 10, 0]


@torch.no_grad()
def test_no_prompt_past_a_rope_switch_is_served_from_the_cache():
    model = zoo.build(dtype=torch.float32)
    model.config.original_max_position_embeddings = 20
    cache = PromptCache(1 << 20, model.config)
    cache.keep(None, [1] * 10, model(torch.tensor([[1] * 10]), use_cache=True)[zoo.CACHE])
    assert [cache.find(None, [1] * length)[1] for length in (19, 20)] == [10, 0]


@torch.no_grad()
@pytest.mark.parametrize(("most_bytes", "kept"), [(1 << 20, 10), (1500, 0)])
def test_a_recurrent_state_counts_towards_the_bytes(most_bytes, kept):
    model = zoo.build("lfm2", torch.float32)
    cache = PromptCache(most_bytes, model.config)  # The keys, values and ids take 1,360 bytes.
    cache.keep(None, [1] * 11, model(torch.tensor([[1] * 10]), use_cache=True)[zoo.CACHE], resumable=True)
    assert cache.find(None, [1] * 12)[1] == kept
