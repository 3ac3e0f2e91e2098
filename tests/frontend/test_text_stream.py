"""The text of an answer, token by token."""

import transformers
from hypothesis import given
from hypothesis import strategies as st
from served import END, byte_tokenizer
from tokenizers import Tokenizer, decoders, models

from anpd.frontend.text_stream import TextStream

BYTES = byte_tokenizer()


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=12))
def test_the_pieces_are_whole_characters_and_join_to_the_text(text):
    stream = TextStream(BYTES)
    assert [piece for token in [*text.encode(), END] if (piece := stream.add(token))] == list(text)
    assert stream.held_back() == ""


def test_a_character_that_was_cut_short_is_held_back():
    stream = TextStream(BYTES)
    assert [stream.add(token) for token in "a€".encode()[:-1]] == ["a", "", ""]
    assert stream.held_back() == "\ufffd"


def test_a_word_keeps_its_space_after_any_earlier_token():
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert list(map(TextStream(tokenizer).add, [0, 1])) == ["one", " two"]
    assert TextStream(tokenizer, context=[0]).add(1) == " two"
