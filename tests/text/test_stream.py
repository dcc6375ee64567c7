import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.protocol import SamplingParams
from jaxserve.text import TextStream

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=80)


def after_prompt(tokenizer, text):
    """The ids of `text` where it follows other text, so that no space is put before it."""
    prompt = tokenizer.encode("7", add_special_tokens=False)
    ids = tokenizer.encode("7" + text, add_special_tokens=False)
    assert ids[: len(prompt)] == prompt
    return ids[len(prompt) :]


def run(tokenizer, ids, prompt=(1,), **sampling):
    """The chunk of each token, then the one of `finish`; and the stop reason."""
    stream = TextStream(tokenizer, prompt, SamplingParams(max_tokens=None, **sampling))
    return [*map(stream.push, ids), stream.finish()], stream.stop_reason


def streamed(tokenizer, text, **sampling):
    chunks, reason = run(tokenizer, after_prompt(tokenizer, text), **sampling)
    return "".join(chunks), reason


def test_a_character_of_several_tokens_comes_whole(tokenizer):
    assert run(tokenizer, after_prompt(tokenizer, "𠮷龍"))[0] == ["", "", "", "𠮷", "", "", "龍", ""]
    *early, last, held = run(tokenizer, after_prompt(tokenizer, "🦜"))[0]
    assert (set(early), last, held) == ({""}, "🦜", "")


@SEEDED
@given(st.text().filter(lambda text: "▁" not in text))
def test_chunks_join_to_the_text(tokenizer, text):
    assert streamed(tokenizer, text, skip_special_tokens=False) == (text, None)


@SEEDED
@given(st.lists(st.integers(0, 440)))
def test_chunks_of_any_ids_join_to_the_unstreamed_text(tokenizer, ids):
    ids = [*after_prompt(tokenizer, "a"), *ids, *after_prompt(tokenizer, "a")]
    assert "".join(run(tokenizer, ids)[0]) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character_leaks_nothing(tokenizer, cut):
    ids, rest = after_prompt(tokenizer, "𠮷"), after_prompt(tokenizer, "龍 the")
    assert "".join(run(tokenizer, ids[cut:] + rest, prompt=[1, *ids[:cut]])[0]) == "龍 the"
    assert "".join(run(tokenizer, rest, prompt=[1, *ids[:cut]])[0]) == "龍 the"


def test_output_that_ends_inside_a_character_drops_it(tokenizer):
    assert "".join(run(tokenizer, after_prompt(tokenizer, " the🦜")[:-1])[0]) == " the"


def test_a_byte_that_can_start_no_character_is_replaced_at_once(tokenizer):
    stray = after_prompt(tokenizer, "🦜")[-1]
    assert run(tokenizer, [stray, stray], prompt=after_prompt(tokenizer, "🦜"))[0] == ["\ufffd", "\ufffd", ""]


def test_every_space_is_kept_the_first_one_too(tokenizer):
    assert streamed(tokenizer, " the  rain   and ") == (" the  rain   and ", None)


def test_special_tokens_show_only_on_request(byte_level):
    assert streamed(byte_level, "a<|im_start|><think>b")[0] == "a<think>b"
    assert streamed(byte_level, "a<|im_start|><think>b", skip_special_tokens=False)[0] == "a<|im_start|><think>b"


def test_a_padding_id_adds_nothing(tokenizer):
    first, *rest = after_prompt(tokenizer, "🦜")
    assert "".join(run(tokenizer, [first, 5000, *rest], prompt=[5000])[0]) == "🦜"


def test_a_stop_string_across_tokens_is_never_sent(tokenizer):
    assert len(after_prompt(tokenizer, " the 🦜 and")) > 3
    assert streamed(tokenizer, " in the 🦜 and the", stop="he 🦜 a") == (" in t", "he 🦜 a")


def test_a_stop_string_inside_a_token_cuts_it(tokenizer):
    assert run(tokenizer, after_prompt(tokenizer, " the"), stop="h") == ([" t", ""], "h")
    assert run(tokenizer, after_prompt(tokenizer, " the"), stop="h", include_stop_str_in_output=True)[0] == [" th", ""]


def test_the_start_of_a_stop_string_is_delivered_at_the_end(tokenizer):
    assert run(tokenizer, after_prompt(tokenizer, " the"), stop="he end") == ([" t", "he"], None)


def test_the_prompt_is_no_part_of_a_stop_string(tokenizer):
    the = after_prompt(tokenizer, " the")
    assert run(tokenizer, the, prompt=the, stop="e t")[1] is None


def test_stop_strings_wait_for_min_tokens(tokenizer):
    assert streamed(tokenizer, " the" * 5, stop="h", min_tokens=2) == (" the the t", "h")
    assert streamed(tokenizer, " the" * 5, stop="e t", min_tokens=2) == (" the th", "e t")


def by_brute_force(pieces, stops, min_tokens, include):
    """The text released after each token, the final text, and the stop string, each worked out from scratch."""
    released, text = [], ""
    for count, piece in enumerate(pieces, 1):
        for char in piece:
            text += char
            if count > min_tokens and (ended := [stop for stop in stops if text.endswith(stop)]):
                stop = max(ended, key=len)
                text = text if include else text.removesuffix(stop)
                return released + [text] * (len(pieces) - len(released)), text, stop
        held = max(size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size]))
        released.append(text[: len(text) - held])
    return released, text, None


@settings(SEEDED, max_examples=400)
@given(
    st.lists(st.sampled_from(["t", "h", "e", " ", " t", "he", " the"]), max_size=12),
    st.lists(st.text("the ", min_size=1, max_size=5), min_size=1, max_size=4),
    st.integers(0, 4),
    st.booleans(),
)
def test_text_is_released_as_soon_as_it_is_safe_and_no_sooner(byte_level, pieces, stops, min_tokens, include):
    ids = [token for piece in pieces for token in byte_level.encode(piece)]
    assert len(ids) == len(pieces)
    chunks, reason = run(byte_level, ids, stop=stops, min_tokens=min_tokens, include_stop_str_in_output=include)
    released = ["".join(chunks[: count + 1]) for count in range(len(ids))]
    assert (released, "".join(chunks), reason) == by_brute_force(pieces, stops, min_tokens, include)
