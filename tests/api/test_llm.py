"""`LLM` and `AsyncLLM` as a notebook uses them: made and called inside a running event loop."""

import asyncio

import pytest

import jaxserve
from tests import references

SMALL = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16, "num_pages": 32}


@pytest.mark.slow
def test_both_give_transformers_tokens_inside_a_running_loop(checkpoint):
    case = references.load("llama3")["cases"][0]
    greedy = jaxserve.SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)

    async def cell():
        with jaxserve.LLM(checkpoint("llama3"), **SMALL) as llm:
            outputs = llm.generate(case["prompt"], greedy)
        async with jaxserve.AsyncLLM(checkpoint("llama3"), **SMALL) as llm:
            outputs += await llm.generate(case["prompt"], greedy)
            return [*outputs, [output async for output in llm.generate(case["prompt"], greedy)][-1]]

    assert [output.outputs[0].token_ids for output in asyncio.run(cell())] == [case["token_ids"]] * 3
