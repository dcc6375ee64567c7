"""Records losses and gradients from transformers and PEFT: `python -m tests.tune.record`. Needs torch.

Each sequence runs alone there, so packing, shared prompts and accumulation are checked too.
"""

import json
import tempfile

import peft
import torch
import transformers
from safetensors.numpy import load_file

from jaxserve.models.peft import write_adapter
from tests import tiny
from tests.tune import cases

QUANTIZATIONS = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}


def load(name, folder, kind=transformers.AutoModelForCausalLM, **options):
    source, config = tiny.write_checkpoint(name, f"{folder}/model"), tiny.FAMILIES[name]
    if quantized := QUANTIZATIONS.get(config.get("quantization_config", {}).get("quant_method")):
        options["quantization_config"] = quantized(dequantize=True)
    if config["model_type"] == "kimi_k2":
        source = tiny.edited(source, f"{folder}/renamed", model_type="deepseek_v3")
    return kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager", **options).float()


def adapted(name, folder):
    write_adapter(cases.adapter(name), f"{folder}/adapter", f"{folder}/model")
    return peft.PeftModel.from_pretrained(load(name, folder), f"{folder}/adapter", is_trainable=True)


def logprobs(model, tokens, start, temperature=1.0):
    ids = torch.tensor([tokens])
    scores = (model(ids).logits[0, start - 1 : -1] / temperature).log_softmax(-1)
    return scores.gather(1, ids[0, start:, None])[:, 0]


def next_token(model):
    total = sum(len(tokens) - start for tokens, start in cases.SEQUENCES)
    loss = 0
    for tokens, start in cases.SEQUENCES:
        labels = torch.tensor([[-100] * start + tokens[start:]])
        loss = loss + model(torch.tensor([tokens]), labels=labels).loss * (len(tokens) - start) / total
    return loss


def dpo(model):
    def gain(tokens, start):
        with model.disable_adapter(), torch.no_grad():
            before = logprobs(model, tokens, start).sum()
        return logprobs(model, tokens, start).sum() - before

    margins = [gain(p + chosen, len(p)) - gain(p + rejected, len(p)) for p, chosen, rejected in cases.PAIRS]
    return -torch.nn.functional.logsigmoid(cases.BETA * torch.stack(margins)).mean()


def grpo(model):
    terms = []
    for prompt, *replies in cases.PAIRS:
        for reply, advantage in zip(replies, cases.ADVANTAGES, strict=True):
            with model.disable_adapter(), torch.no_grad():
                before = logprobs(model, prompt + reply, len(prompt), cases.TEMPERATURE)
            now = logprobs(model, prompt + reply, len(prompt), cases.TEMPERATURE)
            divergence = (before - now).exp() - (before - now) - 1
            terms.append(-advantage * (now - now.detach()).exp() + cases.BETA * divergence)
    return torch.cat(terms).mean()


def reward(model):
    model.score.weight.data = torch.tensor(cases.score_head(model.config.hidden_size))
    scores = [[model(torch.tensor([p + reply])).logits[0, 0] for reply in replies] for p, *replies in cases.PAIRS]
    return -torch.nn.functional.logsigmoid(torch.stack([chosen - rejected for chosen, rejected in scores])).mean()


def recorded(model, loss, folder):
    """Saving the gradients as weights gives them a checkpoint's names and shapes."""
    (value := loss(model)).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0 if parameter.grad is None else parameter.grad)
    model.save_pretrained(f"{folder}/gradients")
    name = "adapter_model" if isinstance(model, peft.PeftModel) else "model"
    tensors = load_file(f"{folder}/gradients/{name}.safetensors")
    gradients = {key.removeprefix("base_model.model."): v for key, v in tensors.items() if "correction_bias" not in key}
    return {"loss": value.item(), "gradients": cases.sketch(gradients)}


def main():
    classifier = {"kind": transformers.AutoModelForSequenceClassification, "num_labels": 1}
    wanted = {name: (lambda folder, name=name: load(name, folder), next_token) for name in cases.FAMILIES}
    wanted |= {f"{name} lora": (lambda folder, name=name: adapted(name, folder), next_token) for name in cases.ADAPTED}
    wanted |= {loss.__name__: (lambda folder: adapted(cases.USUAL, folder), loss) for loss in (dpo, grpo)}
    wanted["reward"] = (lambda folder: load(cases.USUAL, folder, **classifier), reward)
    results = {"versions": {module.__name__: module.__version__ for module in (torch, transformers, peft)}}
    for name, (model, loss) in wanted.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = recorded(model(folder), loss, folder)
        print(name, results[name]["loss"])
    cases.RECORDED.write_text(json.dumps(results, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
