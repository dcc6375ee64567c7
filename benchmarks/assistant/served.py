"""What is measured through a server that runs configs/assistant.yaml."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import openai
import yaml

from benchmarks.assistant import corpus
from jaxserve.assistant.retrieval.cache import may_agree, particulars, words_of

THRESHOLDS = 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.99
HERE = Path(__file__).parent


def client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))


def retrieval(api: Any, distractors: bool = True) -> dict[str, Any]:
    """A question is answered if a result has its words, and names their file and page. The manual is the distractor."""
    files = corpus.files() | {each.name: each.read_bytes() for each in HERE.parents[1].glob("docs/*.md") if distractors}
    store, start = api.vector_stores.create().id, time.perf_counter()
    batch = api.vector_stores.file_batches.upload_and_poll(store, files=list(files.items()), poll_interval_ms=100)
    report: dict[str, Any] = {
        "files": batch.file_counts.completed,
        "seconds to index": round(time.perf_counter() - start, 1),
    }
    ids = [each.id for each in api.vector_stores.files.list(store)]
    report["chunks"] = sum(len(api.vector_stores.files.content(each, vector_store_id=store).data) for each in ids)
    for name, ranker in (("reranked", "auto"), ("by vectors alone", "none")):
        ranks, seconds = {}, []
        for question, file, words in corpus.QUESTIONS:
            start, place = time.perf_counter(), (file, corpus.page_of(file, words))
            found = api.vector_stores.search(
                store, query=question, max_num_results=5, ranking_options={"ranker": ranker}
            ).data
            seconds.append(time.perf_counter() - start)
            right = [
                (each.filename, each.page) == place and words in " ".join(each.content[0].text.split())
                for each in found
            ]
            ranks[question] = [*right, True].index(True) + 1 if any(right) else 99
        report[name] = {f"recall@{k}": statistics.mean(rank <= k for rank in ranks.values()) for k in (1, 5)}
        report[name] |= {
            "recall@5 in the scan": statistics.mean(
                ranks[q] <= 5 for q, file, _ in corpus.QUESTIONS if file == corpus.SCAN
            ),
            "recall@5, held out": statistics.mean(ranks[question] <= 5 for question, *_ in corpus.HELD_OUT),
            "missed": [question for question, rank in ranks.items() if rank > 5],
            "median ms": round(1000 * statistics.median(seconds)),
        }
    api.vector_stores.delete(store)
    for each in ids:
        api.files.delete(each)
    return report


def cache(api: Any) -> dict[str, Any]:
    """The pairs that the cache would take for one question, at each threshold."""
    report: dict[str, Any] = {}
    for label, pairs in yaml.safe_load((HERE / "pairs.yaml").read_text()).items():
        vectors = [
            [each.embedding for each in api.embeddings.create(model="embedder", input=pair).data] for pair in pairs
        ]
        cosines = np.array([np.dot(*each) for each in vectors])
        alike = np.array([particulars(a) == particulars(b) and may_agree(words_of(a), words_of(b)) for a, b in pairs])
        report[label] = {"pairs": len(pairs), "by cosine alone": {str(t): int(sum(cosines >= t)) for t in THRESHOLDS}}
        report[label]["hits"] = {str(t): int(sum(alike & (cosines >= t))) for t in THRESHOLDS}
        report[label]["highest cosine"] = round(float(cosines[alike].max()), 3)
    return report


def turns(api: Any, model: str, tokens: int = 48) -> list[dict[str, Any]]:
    """Ten turns of one conversation: the tokens that each adds to the prompt, and those that it computes."""
    name, rows, before = api.conversations.create().id, [], 0
    for question, *_ in corpus.QUESTIONS[:40:4]:
        options = {"model": model, "temperature": 0, "max_output_tokens": tokens, "extra_body": {"cache_salt": name}}
        usage = api.responses.create(conversation=name, input=question, **options).usage
        computed = usage.input_tokens - usage.input_tokens_details.cached_tokens
        rows.append({"prompt": usage.input_tokens, "new": usage.input_tokens - before, "computed": computed})
        before = usage.total_tokens
    api.conversations.delete(name)
    return rows
