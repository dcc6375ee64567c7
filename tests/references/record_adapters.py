"""Records what PEFT computes with adapters: `python -m tests.references.record_adapters`. Needs torch and peft."""

import json
import tempfile
import warnings

import peft
import torch
import transformers

from tests import adapters, tiny
from tests.references.record import prompts, record_case

KEPT = ("prompt_token_ids", "prompt_logprobs", "token_ids", "top_logprobs")


def base(family, folder):
    source = tiny.write_checkpoint(family, f"{folder}/{family}")
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def made_by_peft(folder):
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\..*": 2}, "alpha_pattern": {"o_proj": 1}}
    config = peft.LoraConfig(
        r=3, lora_alpha=2, target_modules="all-linear", use_rslora=True, init_lora_weights=False, **patterns
    )
    model = peft.get_peft_model(base("llama3", folder), config)
    model.peft_config["default"].base_model_name_or_path = "llama3"
    model.save_pretrained(adapters.FROM_PEFT)
    (adapters.FROM_PEFT / "README.md").unlink()
    return model


def made_here(family, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base(family, folder), adapters.write(family, f"{folder}/lora-{family}"))


if __name__ == "__main__":
    tokenizer, cases = transformers.TokenizersBackend.from_pretrained(tiny.TOKENIZER), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("from_peft", *adapters.FAMILIES):
            model = made_by_peft(scratch) if name == "from_peft" else made_here(name, scratch)
            case = record_case(model.eval(), tokenizer, prompts(False)[1])
            cases[name] = [{key: case[key] for key in KEPT}]
    result = {"peft": peft.__version__, "transformers": transformers.__version__, "cases": cases}
    (adapters.RECORDED / "outputs.json").write_text(json.dumps(result, separators=(",", ":")) + "\n")
