"""Seeded pictures, sounds and a tiny vision model. `record.py` saves what transformers makes of them.

`speech.flac` is `SPOKEN` in Piper's `en_US-ljspeech-medium` voice, which was trained on public-domain recordings.
"""

import io
import json
import shutil
import wave
from pathlib import Path

import numpy as np
import tokenizers
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

from tests import tiny

HERE = Path(__file__).parent
SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPOKEN = "The train leaves the station in the morning. Please bring your ticket and a warm coat."
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MARKS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# Each is the sizes of its pictures, and whether they are seen in low detail.
TINY_CASES = [([(90, 70)], False), ([(20, 61)], False), ([(50, 50), (200, 9)], False), ([(90, 70)], True), ([], False)]
REAL_CASES = [([(640, 160)], False), ([(320, 240)], True)]


def picture(size, seed=0):
    """A red disc and a blue square, on a speckled white."""
    image = Image.fromarray(np.random.RandomState(seed).randint(215, 256, (size[1], size[0], 3), np.uint8))
    draw, unit = ImageDraw.Draw(image), min(size) // 2
    draw.ellipse((unit // 4, unit // 2, unit + unit // 4, unit + unit // 2), "red")
    draw.rectangle((size[0] - unit, unit // 2, size[0] - unit // 4, unit + unit // 4), "blue")
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(sizes, low=False, seed=0, question="What shapes and colours are in this picture?"):
    images = [{"type": "image", "image": picture(size, seed), "detail": "low" if low else "auto"} for size in sizes]
    return [{"role": "user", "content": [*images, {"type": "text", "text": question}]}]


def write_tiny_vision_model(folder):
    folder, random, hidden = Path(folder), np.random.RandomState(7), 48
    shutil.copytree(tiny.TOKENIZER, folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    vision = {"hidden_size": hidden, "intermediate_size": 80, "num_attention_heads": 3, "num_hidden_layers": 2}
    text = tiny.FAMILIES["llama3"] | {"pad_token_id": 0}
    files = {
        "config": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": tokenizer.token_to_id("<image>"),
            "pad_token_id": 0,
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "text_config": text | {"tie_word_embeddings": False},
            "vision_config": vision | {"image_size": 32, "patch_size": 4},
        },
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.4, 0.5],
        },
        "processor_config": {"image_seq_len": 16, "processor_class": "Idefics3Processor"},
    }
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    tensors = {name.replace("model.", "model.text_model."): value for name, value in tiny.weights("llama3").items()}
    tensors["lm_head.weight"] = random.randn(tiny.VOCAB_SIZE, text["hidden_size"]) / 3

    def draw(name, *shape, mean=0.0):
        tensors[f"model.vision_model.{name}.weight"] = mean + random.randn(*shape) / np.prod(shape[1:] or 25) ** 0.5
        if "position" not in name:
            tensors[f"model.vision_model.{name}.bias"] = random.randn(shape[0]) / 5

    draw("embeddings.patch_embedding", hidden, 3, 4, 4)
    draw("embeddings.position_embedding", 64, hidden)
    draw("post_layernorm", hidden, mean=1)
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        for name in ("q", "k", "v", "out"):
            draw(f"{layer}.self_attn.{name}_proj", hidden, hidden)
        draw(f"{layer}.layer_norm1", hidden, mean=1)
        draw(f"{layer}.layer_norm2", hidden, mean=1)
        draw(f"{layer}.mlp.fc1", 80, hidden)
        draw(f"{layer}.mlp.fc2", hidden, 80)
    tensors["model.connector.modality_projection.proj.weight"] = random.randn(text["hidden_size"], 4 * hidden) / 30
    save_file({k: v.astype(np.float32) for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def sounds(speech):
    """Each is int16 samples at 16 kHz, and what is asked. The long one has speech across its first window's end."""
    gap = np.zeros(16_000 * 4, np.int16)
    long = np.concatenate([speech, gap, speech // 2, gap, speech, gap[:8000], speech, gap[:8000], speech // 3])
    return {
        "plain": (speech, {}),
        "timed": (speech, {"timestamps": True}),
        "prompted": (speech, {"prompt": "A railway announcement.", "language": "en"}),
        "long": (long, {"timestamps": True}),
    }


def wav(samples, rate=16_000, channels=1):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((channels, 2, rate, 0, "NONE", ""))
        out.writeframes(np.repeat(samples, channels).tobytes())
    return file.getvalue()


def words(text):
    return "".join(char for char in text.lower() if char.isalnum() or char == " ").split()


def recorded(name):
    return json.loads((HERE / "references.json").read_text())[name]
