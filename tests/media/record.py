"""Records references from transformers: `python -m tests.media.record`. Needs torch, pillow and soundfile."""

import json
import tempfile

import soundfile
import torch
import transformers

from tests.media import cases

STEPS = 24


@torch.inference_mode()
def seen(source, listed):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    processor, results = transformers.AutoProcessor.from_pretrained(source), []
    for sizes, low in listed:
        text = processor.apply_chat_template(cases.chat(sizes), add_generation_prompt=True)
        images = [cases.picture(size) for size in sizes] or None
        inputs = processor(
            text=text, images=images, do_image_splitting=not low, add_special_tokens=False, return_tensors="pt"
        )
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        top = torch.cat(model.generate(**inputs, max_new_tokens=STEPS, **options).logits).log_softmax(-1).max(-1)
        ids = {"prompt_token_ids": inputs.input_ids[0].tolist(), "token_ids": top.indices.tolist()}
        results.append(
            ids | {"logprobs": top.values.double().round(decimals=6).tolist(), "text": processor.decode(top.indices)}
        )
    return results


@torch.inference_mode()
def heard():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(cases.WHISPER, dtype=torch.float32)
    processor, results = transformers.AutoProcessor.from_pretrained(cases.WHISPER), {}
    for name, (samples, asked) in cases.sounds(soundfile.read(cases.HERE / "speech.flac", dtype="int16")[0]).items():
        long = {"truncation": False, "padding": "longest"} if name == "long" else {}
        inputs = processor(
            samples / 32768, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **long
        )
        options = {"return_timestamps": "timestamps" in asked, "language": asked.get("language"), "task": "transcribe"}
        if "prompt" in asked:
            options["prompt_ids"] = processor.get_prompt_ids(asked["prompt"], return_tensors="pt")
        (segments,) = model.generate(**inputs, **options, return_segments=True)["segments"]
        results[name] = [
            {"start": round(float(s["start"]), 2), "end": round(float(s["end"]), 2), "tokens": s["tokens"].tolist()}
            | {"text": processor.decode(s["tokens"], skip_special_tokens=True)}
            for s in segments
        ]
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny = seen(cases.write_tiny_vision_model(folder), cases.TINY_CASES)
    found = {"tiny": tiny, "whisper": heard(), "smolvlm": seen(cases.SMOLVLM, cases.REAL_CASES)}
    found["versions"] = {"transformers": transformers.__version__, "torch": torch.__version__}
    (cases.HERE / "references.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
