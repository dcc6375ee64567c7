"""The real command on a tiny checkpoint, against what transformers recorded."""

import shutil
import signal

import pytest

from jaxserve import Client, SamplingParams
from jaxserve.protocol import InvalidRequest
from tests import references

SMALL = "dtype: float32\nmax-num-seqs: 2\nmax-num-batched-tokens: 16\nnum-pages: 32\nserved-model-name: tiny\n"


def test_a_served_checkpoint_gives_transformers_tokens_and_resumes_a_cut_stream(spawn, checkpoint, tmp_path):
    (config := tmp_path / "config.yaml").write_text(SMALL)
    server = spawn("serve", checkpoint("llama3"), "--config", config, module="jaxserve").ready()
    cases = references.load("llama3")["cases"]
    greedy = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, logprobs=0)
    with Client(server.address) as client:
        with pytest.raises(InvalidRequest, match="outside the vocabulary"):
            next(client.stream({"prompt_token_ids": [389]}))
        for case in cases:
            (output,) = (
                client.generate(case["prompt"], greedy) if "prompt" in case else client.chat(case["messages"], greedy)
            )
            sample = output.outputs[0]
            assert (output.prompt_token_ids, sample.token_ids) == (case["prompt_token_ids"], case["token_ids"])
            assert sample.cumulative_logprob == pytest.approx(sum(case["logprobs"]), abs=1e-2)

        settings = {"max_tokens": 40, "ignore_eos": True, "presence_penalty": 0.5}
        first = next(client.stream("Once", SamplingParams(**settings)))
        seeded = SamplingParams(**settings, seed=first.seed)
        events = [first, *client.stream("Once", seeded, output_token_ids=first.token_ids)]
        whole = client.generate("Once", seeded)[0].outputs[0]
        assert [token for event in events for token in event.token_ids] == whole.token_ids
        assert "".join(event.text for event in events) == whole.text

    assert 'vllm:num_requests_running{model_name="tiny"} 0.0' in server.metrics()
    server.send_signal(signal.SIGTERM)
    assert server.finish() == 0


@pytest.mark.slow
def test_a_truncated_weight_file_stops_the_server_with_its_name(spawn, checkpoint, tmp_path):
    weights = shutil.copytree(checkpoint("llama3"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    server = spawn("serve", weights.parent, module="jaxserve")
    assert server.finish() == 1
    assert server.seen.splitlines()[-1].startswith("error: ")
    assert "model.safetensors" in server.seen.splitlines()[-1]
