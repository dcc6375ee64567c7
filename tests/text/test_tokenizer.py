import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.protocol import Chat, InvalidRequest, limits
from jaxserve.text import TOKENIZER_FILES, load_tokenizer
from tests import references
from tests.text import cases

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
WORDS = st.lists(st.text("theanswrHlo.,1é你🙂🦜", min_size=1, max_size=8), min_size=1, max_size=8)


def assert_matches(tokenizer, record):
    assert [tokenizer.encode(text) for text in cases.TEXTS] == record["ids"]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in cases.TEXTS] == record["bare_ids"]
    assert [tokenizer.decode(ids) for ids in record["ids"]] == record["decoded"]
    plain = [tokenizer.decode(ids, skip_special_tokens=True) for ids in record["ids"]]
    assert plain == record["decoded_without_specials"]
    assert tokenizer.eos_token_ids == {record["eos"]}


@pytest.mark.parametrize("name", cases.FOLDERS)
def test_ids_and_text_equal_transformers(name, tmp_path, expected):
    assert_matches(load_tokenizer(cases.write_folder(tmp_path, *cases.FOLDERS[name])), expected["texts"][name])


@pytest.mark.hub
def test_a_real_model_gives_transformers_ids(expected):
    from jaxserve.models import hub

    tokenizer = load_tokenizer(hub.fetch(cases.REAL_MODEL, None, TOKENIZER_FILES))
    assert_matches(tokenizer, expected["texts"][cases.REAL_MODEL])
    for case in references.load(cases.REAL_MODEL)["cases"]:
        ids = tokenizer.encode(case["prompt"]) if "prompt" in case else tokenizer.encode_chat(Chat(case["messages"]))
        assert ids == case["prompt_token_ids"]
        assert tokenizer.decode(case["token_ids"], skip_special_tokens=True) == case["text"]


@pytest.mark.parametrize("name", ["sentencepiece", "unigram"])
def test_ids_equal_those_of_sentencepiece_itself(name):
    ours = load_tokenizer(cases.FIXTURES / name)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(cases.FIXTURES / name / "tokenizer.model"))

    @SEEDED
    @given(WORDS, st.sampled_from([" ", "  ", "\n"]))
    def check(words, gap):
        text = gap.join(words)
        assert ours.encode(text) == theirs.encode(text, add_bos=True)

    check()


@SEEDED
@given(st.text().filter(lambda text: not text.startswith(" ") and "▁" not in text))
def test_decoding_undoes_encoding(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@SEEDED
@given(st.lists(st.integers(0, 388)))
def test_any_ids_decode_as_the_tokenizers_library_does(byte_level, ids):
    library = tokenizers.Tokenizer.from_file(str(cases.FIXTURES / "byte_level" / "tokenizer.json"))
    assert byte_level.decode(ids) == library.decode(ids, skip_special_tokens=False)


def test_a_padding_id_has_no_text(tokenizer):
    ids = tokenizer.encode("the rain", add_special_tokens=False)
    assert tokenizer.decode(np.array([5000, *ids, 2**31 - 1])) == "the rain"
    assert tokenizer.token_text(5000) == ""


def test_a_token_keeps_its_leading_space(tokenizer):
    assert tokenizer.token_text(tokenizer.encode("in the")[-1]) == " the"
    assert tokenizer.token_text(tokenizer.encode("🦜")[-1]) == "\ufffd"


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "must be a string"), (b"hi", "must be a string"), ("a\ud800", "lone surrogate at character 1")],
)
def test_what_is_not_text_is_refused(byte_level, text, message):
    with pytest.raises(InvalidRequest, match=message):
        byte_level.encode(text)


def test_an_over_long_text_is_refused(byte_level):
    with pytest.raises(InvalidRequest, match=f"the limit is {limits.MAX_PROMPT_CHARS}"):
        byte_level.encode("a" * (limits.MAX_PROMPT_CHARS + 1))


@pytest.mark.parametrize("ids", [[-1], [2**40], [1.5], "12", None])
def test_what_is_not_a_list_of_ids_is_refused(byte_level, ids):
    with pytest.raises(InvalidRequest, match="token_ids"):
        byte_level.decode(ids)


def test_encoding_lets_other_threads_run(byte_level):
    """With forced switches off, this thread can run before the worker ends only if the worker releases the GIL."""
    text, results = "the ferry leaves " * 30_000, []
    byte_level.encode("so that nothing is imported below")
    worker = threading.Thread(target=lambda: results.append(byte_level.encode(text)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        ran_meanwhile = not results
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert ran_meanwhile
    assert byte_level.decode(results[0]) == text


def test_threads_share_a_tokenizer(expected):
    tokenizer = load_tokenizer(cases.FIXTURES / "metaspace")
    record = expected["texts"]["metaspace"]
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), cases.TEXTS * 20)
        assert list(texts) == record["decoded"] * 20
