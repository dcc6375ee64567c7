"""Records `authors/`: `python -m tests.heads.record`. Needs torch, transformers, and SafeAILab/EAGLE on the path."""

import json
import random
import tempfile
from types import SimpleNamespace

import torch
import transformers
from eagle.model.cnets import Model

from tests import heads, oracle, tiny

HIDDEN, DEPTH = 32, 4


@torch.inference_mode()
def main():
    settings, tensors = heads.settings(HIDDEN), heads.weights(HIDDEN)
    defaults = {"pad_token_id": None, "max_position_embeddings": 512, "rope_scaling": None, "pretraining_tp": 1}
    head = Model(SimpleNamespace(**settings, **defaults, hidden_act="silu")).eval()
    head.load_state_dict({name: torch.from_numpy(value) for name, value in tensors.items()})
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny.write_checkpoint(oracle.NAME, folder))
    outputs, cases = [], []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    for length in (2, 9, 40):
        outputs.clear()
        ids = torch.tensor([random.Random(length).choices(range(3, tiny.VOCAB_SIZE), k=length)])
        model(ids[:, :-1])
        hidden, new, cache = torch.cat([outputs[tap] for tap in heads.TAPS], -1), ids[:, 1:], None
        case = {"token_ids": ids[0].tolist(), "draft": [], "logits": []}
        for _ in range(DEPTH):
            hidden, cache = head(hidden, new, past_key_values=cache, use_cache=True)
            logit, own = head.lm_head(head.norm(hidden := hidden[:, -1:])).max(-1)
            case["draft"].append((new := own + head.d2t[own]).item())
            case["logits"].append(round(logit.item(), 5))
        cases.append(case)
    heads.AUTHORS.mkdir(exist_ok=True)
    torch.save(head.half().state_dict(), heads.AUTHORS / "pytorch_model.bin")
    (heads.AUTHORS / "config.json").write_text(json.dumps(settings, indent=1) + "\n")
    (heads.AUTHORS / "drafts.json").write_text(json.dumps(cases) + "\n")
    whole = torch.arange(24).reshape(4, 6)
    views = {"part": whole[1:3, 2:5], "turned": torch.nn.Parameter(whole.bfloat16().T), "single": torch.tensor(2.5)}
    torch.save(views, heads.AUTHORS.parent / "views.bin", pickle_protocol=4)


if __name__ == "__main__":
    main()
