"""A vision model in the paged engine, and image files as people save them."""

import base64
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image as Pillow

from jaxserve import LLM, Client, SamplingParams, run_batch, save_checkpoint
from jaxserve.media import pictures
from jaxserve.protocol import Chat, ConfigError, InvalidRequest
from jaxserve.protocol.images import Image, inlined
from tests.api.serving import serving
from tests.engines import SMALL, lazy_llm, no_compile
from tests.fleet.conftest import cluster  # noqa: F401
from tests.media import cases

pytestmark = pytest.mark.xdist_group("vision")
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
PHOTO = cases.picture((90, 70))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.write_tiny_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", **SMALL) as llm:
        yield llm


def bits(output):
    sample = output.outputs[0]
    return [(token, at[token].logprob) for token, at in zip(sample.token_ids, sample.logprobs, strict=True)]


def assert_as_recorded(llm, listed, name, error):
    outputs = llm.chat([cases.chat(*case) for case in listed], GREEDY)
    for output, expected in zip(outputs, cases.recorded(name), strict=True):
        assert output.prompt_token_ids == expected["prompt_token_ids"]
        assert output.outputs[0].token_ids == expected["token_ids"]
        assert [logprob for _, logprob in bits(output)] == pytest.approx(expected["logprobs"], abs=error)


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(source):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}, "What is it?"]}]


def test_it_gives_the_ids_of_transformers_with_no_compile(llm):
    with no_compile():
        assert_as_recorded(llm, cases.TINY_CASES, "tiny", 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": "data=2,pipeline=2"},
        pytest.param({"mesh": "tensor=2", "speculate": "ngram"}, marks=pytest.mark.slow),
        pytest.param({"kernels": "reference"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_so_does_any_layout(folder, settings):
    with lazy_llm(folder, dtype="float32", **settings) as llm:
        assert_as_recorded(llm, cases.TINY_CASES, "tiny", 1e-4)


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_gives_the_ids_of_transformers():
    with LLM(cases.SMOLVLM, dtype="float32", max_model_len=1024, max_num_seqs=16) as llm:
        assert_as_recorded(llm, cases.REAL_CASES, "smolvlm", 2e-3)


def test_the_prefix_cache_knows_an_image_by_its_content(llm):
    def ask(seed, salt="one"):
        chat = [{"role": "system", "content": "Look closely. " * 6}, *cases.chat([(90, 70)], seed=seed)]
        return llm.chat(chat, GREEDY, cache_salt=salt)[0]

    first, again, other = ask(1), ask(1), ask(2)
    before = first.prompt_token_ids.index(llm.tokenize("<image>", add_special_tokens=False)[0])
    assert other.prompt_token_ids == first.prompt_token_ids
    assert again.num_cached_tokens == (len(first.prompt_token_ids) - 1) // 16 * 16
    assert other.num_cached_tokens == before // 16 * 16 > 0
    assert bits(again) == bits(first) != bits(other) == bits(ask(2, "cold"))


def test_a_crowd_that_is_preempted_changes_no_bit(llm):
    chats = [cases.chat([(90, 70)], seed=seed) for seed in range(10, 22)]
    alone, before = [llm.chat(chat, GREEDY, cache_salt="alone")[0] for chat in chats[::5]], llm.backend.stats()
    long = SamplingParams(max_tokens=120, temperature=0, ignore_eos=True, logprobs=0)
    assert [bits(each)[:24] for each in llm.chat(chats, long)[::5]] == [bits(each) for each in alone]
    assert llm.backend.stats().preemptions > before.preemptions


def test_every_way_in_gives_the_same_tokens(llm, cluster, tmp_path):  # noqa: F811
    chat, expected = cases.chat([(90, 70)]), cases.recorded("tiny")[0]["token_ids"]
    sent = inlined(Chat(chat)).messages
    gateway = cluster.gateway(cluster.replica(llm.backend))
    with Client(gateway.address) as client, gateway.openai() as openai:
        assert client.info().sees_images
        assert (first := client.chat(chat, GREEDY)[0]).outputs[0].token_ids == expected
        assert bits(client.chat(cases.chat([(90, 70)], seed=3), GREEDY)[0]) != bits(first)  # not its cached reply
        extra = {"extra_body": {"ignore_eos": True, "return_token_ids": True}, "temperature": 0, "model": ""}
        (choice,) = openai.chat.completions.create(messages=sent, max_tokens=24, **extra).choices
        assert choice.token_ids == expected
        image = {"type": "input_image", "image_url": sent[0]["content"][0]["image_url"]["url"], "detail": "auto"}
        parts = [image, {"type": "input_text", "text": chat[0]["content"][1]["text"]}]
        del extra["extra_body"]["return_token_ids"]
        response = openai.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=24, **extra)
        assert response.output_text == choice.message.content
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": sent, "ignore_eos": True}))
    run_batch(llm, tmp_path / "in.jsonl", tmp_path / "out.jsonl", temperature=0, max_tokens=24)
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == choice.message.content


def bomb(side):
    """A PNG that claims to be large."""
    head = struct.pack(">4sIIBBBBB", b"IHDR", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + head + struct.pack(">I", zlib.crc32(head)) + cases.saved(PHOTO)[33:]


@pytest.mark.parametrize(
    ("source", "told"),
    [
        (url(b"<svg></svg>"), "is none of JPEG, PNG"),
        (url(b""), "is none of JPEG, PNG"),
        (url(cases.saved(PHOTO)[:900]), "damaged: image file is truncated"),
        (url(bomb(9000)), "9000 by 9000, and an image may have at most 64,000,000 pixels"),
        (url(bomb(100_000)), "at most 64,000,000 pixels"),
        (url(bytes(21 * 2**20)), "the limit is 20971520"),
        ("data:image/png;base64,@@@", "not a data URL in base64"),
        ("http://127.0.0.1:1/a.png", "none is fetched from there"),
        ("file:///a.png", "none is fetched from there"),
        (7, "must be like"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_image_gets_a_400_that_says_why(llm, source, told):
    with serving(llm.backend) as server:
        reply = server.post("/v1/chat/completions", {"messages": asking(source), "stream": True})
    assert (reply.status_code, told in reply.json()["error"]["message"]) == (400, True), reply.text


def test_text_that_spells_an_images_place_is_refused_unless_the_chat_is_literal(llm):
    chat = cases.chat([(20, 20)], question="What does <image> mean?")
    with pytest.raises(InvalidRequest, match="1 images, and 2 places"):
        llm.chat(chat, GREEDY)
    (output,) = llm.generate(Chat(chat, literal=True), GREEDY)
    assert "What does <image> mean?" in llm.detokenize(output.prompt_token_ids, skip_special_tokens=True)


def test_what_would_lose_the_tower_is_refused(llm, folder, tmp_path):
    with pytest.raises(ConfigError, match="vision tower"):
        llm.update_weights(folder)
    with pytest.raises(ConfigError, match="vision tower"):
        save_checkpoint(tmp_path / "out", folder, {})


def rotated(kind):
    (exif := Pillow.Exif())[0x0112] = 6  # to be turned a quarter clockwise
    return cases.saved(PHOTO.rotate(90, expand=True), kind, exif=exif, quality=100 if kind != "TIFF" else None)


def with_alpha():
    pixels = np.dstack([np.asarray(PHOTO), np.full(PHOTO.size[::-1], 255, np.uint8)])
    pixels[np.asarray(PHOTO).min(axis=2) > 200] = 0  # black, but not there
    return cases.saved(Pillow.fromarray(pixels))


@pytest.mark.parametrize(
    "data",
    [
        *(pytest.param(rotated(kind), id=f"rotated {kind}") for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        pytest.param(cases.saved(PHOTO.convert("CMYK"), "JPEG", quality=100), id="CMYK"),
        pytest.param(with_alpha(), id="alpha"),
        pytest.param(cases.saved(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(180)]), id="animated"),
        pytest.param(cases.saved(PHOTO, "BMP"), id="BMP"),
    ],
)
def test_an_ordinary_file_looks_as_it_should(data):
    seen = np.asarray(pictures.upright(data), int)
    assert pictures.size_of(data) == seen.shape[1::-1] == (90, 70)
    for (x, y), colour in {(25, 35): (255, 0, 0), (68, 30): (0, 0, 255), (85, 65): (235, 235, 235)}.items():
        assert np.abs(seen[y, x] - colour).max() < 35


def test_16_bits_of_grey_are_scaled_and_not_clipped():
    data = cases.saved(Pillow.fromarray(np.full((4, 4), 0x4000, np.uint16)))
    assert pictures.upright(data).getpixel((0, 0)) == (64, 64, 64)


@pytest.mark.parametrize("size", [(1, 1), (1, 4000), (4000, 3), (33, 32), (63, 64)])
def test_any_shape_has_as_many_tiles_as_its_prompt_has_places(size):
    tiling, image = pictures.Tiling(32, 64, True, 1, 16), Image(cases.saved(Pillow.new("RGB", size)))
    assert 16 * len(tiling.tiles(image)) == 16 * tiling.count(image) == tiling.prompt(image).count("<image>")
