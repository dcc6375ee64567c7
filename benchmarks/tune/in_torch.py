"""The peer's process: `python in_torch.py MODEL THREADS`. It answers each line of JSON with one."""

import json
import sys
import time
from typing import Any

import peft
import torch
import transformers


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)


class Peer:
    def versions(self) -> dict[str, str]:
        return {module.__name__: module.__version__ for module in (torch, transformers, peft)}

    def prepare(self, rank: int | None, remat: bool) -> None:
        self.model = load().train()
        if remat:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        if rank:
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def step(self, rows: list[list[int]]) -> float:
        ids, began = torch.tensor(rows), time.perf_counter()
        self.model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - began

    def make_adapter(self, folder: str) -> None:
        """Of random matrices, since a new one would add nothing."""
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(load(), config).save_pretrained(folder)

    def logprobs(self, folder: str, tokens: list[int]) -> list[float]:
        """Of an adapter's folder, or a whole model's."""
        kind = transformers.AutoModelForCausalLM if "merged" in folder else peft.AutoPeftModelForCausalLM
        ids, model = torch.tensor([tokens]), kind.from_pretrained(folder, dtype=torch.float32)
        return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    peer = Peer()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, name)(*arguments)), flush=True)
