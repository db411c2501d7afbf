import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import SamplingParams
from paceline.config import EngineConfig
from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM

ALPHABET = "ab \né漢🦙"
TEXTS = st.text(ALPHABET, min_size=1, max_size=24)


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request, tmp_path_factory):
    """The two ways to split a character: as GPT-2 does, and as Llama 2 does, which also strips a leading space."""
    if request.param == "byte-level":
        return Tokenizer(EngineConfig(model=SMOLLM))
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("a", "b")]).save_pretrained(folder)
    return Tokenizer(EngineConfig(model=str(folder)))


def streamed(tokenizer, prompt, tokens, batch=1, **params):
    detokenizer, pieces = Detokenizer(tokenizer, prompt, SamplingParams(**params)), []
    for start in range(0, len(tokens), batch):
        stop = detokenizer.add(tokens[start : start + batch], may_stop=True)
        pieces.append(detokenizer.take())
        if stop:
            break
    detokenizer.close()
    return [*pieces, detokenizer.take()]


def continuation(tokenizer, prompt_text, text):
    prompt, tokens = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt_text, text))
    return prompt, tokens, tokenizer.decode(prompt + tokens)[len(tokenizer.decode(prompt)) :]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(prompt_text=TEXTS, text=TEXTS, batch=st.integers(1, 5))
def test_split_characters_come_once_and_whole(tokenizer, prompt_text, text, batch):
    prompt, tokens, expected = continuation(tokenizer, "a" + prompt_text, text)
    assert "".join(streamed(tokenizer, prompt, tokens, batch)) == expected


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    text=TEXTS, stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), min_size=1, max_size=3), keep=st.booleans()
)
def test_text_ends_at_the_first_stop_string(tokenizer, text, stops, keep):
    prompt, tokens, whole = continuation(tokenizer, "a", text)
    matches = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    expected = whole[: min(matches)[0 if keep else 1]] if matches else whole
    assert "".join(streamed(tokenizer, prompt, tokens, stop=stops, include_stop_str_in_output=keep)) == expected


def test_a_reply_cut_inside_a_character_keeps_what_came_before(tokenizer):
    prompt, tokens, expected = continuation(tokenizer, "a", "ab🦙")
    pieces = streamed(tokenizer, prompt, tokens[:-1])
    assert "".join(pieces[:-1]) == expected[:-1]
    assert set(pieces[-1]) == {"\ufffd"}
