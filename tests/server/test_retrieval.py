"""`/v1/embeddings` and `/v1/rerank` of a real server, against the engine in this process."""

import numpy as np
import pytest

from tests.generation.support import shared_engine
from tests.server.servers import CAT, CAT_URL, SMALL, ask

pytestmark = pytest.mark.slow

PART = {"type": "image_url", "image_url": {"url": CAT_URL}}


@pytest.fixture
def engine():
    return shared_engine("qwen3_vl")


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # the client's own is base64
def test_openais_client_gets_vectors(server, engine, encoding):
    texts = [f"Text {number}." for number in range(20)]
    response = server.client.embeddings.create(
        model=server.model, input=texts, dimensions=8, extra_body={"pooling": "mean"}, **encoding
    )
    assert [each.index for each in response.data] == list(range(20)) and response.usage.total_tokens > 20
    expected = engine.embed(texts, "mean", dimensions=8)
    np.testing.assert_allclose([each.embedding for each in response.data], expected, atol=1e-4)


def test_pictures_are_embedded(server, engine):
    expected = engine.embed([ask(CAT_URL)], "last", mm_processor_kwargs=SMALL)
    for body in ({"messages": ask(CAT_URL)}, {"input": {"image": CAT_URL, "text": "What is this?"}}):
        (entry,) = server.http.post("/v1/embeddings", json={"pooling": "last", **body}).json()["data"]
        np.testing.assert_allclose([entry["embedding"]], expected, atol=1e-4)


def test_documents_come_back_best_first(server, engine):
    body = {"query": "A cat", "documents": ["A dog.", {"content": [PART]}, "A mat."], "top_n": 2}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    scores = engine.rerank("A cat", ["A dog.", PART, "A mat."], mm_processor_kwargs=SMALL)
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    assert [each["index"] for each in results] == best
    assert [each["relevance_score"] for each in results] == pytest.approx([scores[i] for i in best], rel=1e-3)
    assert [each["document"]["text"] for each in results] == [["A dog.", None, "A mat."][i] for i in best]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"input": "a", "pooling": None}, "give pooling"),
        ("embeddings", {}, "'input' or 'messages'"),
        ("embeddings", {"input": [[1, 2]]}, "token ids"),
        ("embeddings", {"input": ["a", ""]}, "input[1]"),
        ("embeddings", {"input": ["a"] * 2049}, "2,048"),
        ("embeddings", {"input": "a", "temperature": 1}, "temperature"),
        ("embeddings", {"input": "a", "pooling": ["last"]}, "pooling"),
        ("embeddings", {"messages": [{"role": 1, "content": 2}]}, "role"),
        ("embeddings", {"input": [*"abc" * 9, {"image": str(CAT)}]}, "local"),
        ("rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("rerank", {"query": ["a"] * 65, "documents": ["a"]}, "query: it has 65 parts"),
        ("rerank", {"query": 1, "documents": ["a"]}, "an input must be"),
    ],
)
def test_refusals(server, route, body, message):
    pooling = {"pooling": "last"} if route == "embeddings" else {}
    response = server.http.post(f"/v1/{route}", json={**pooling, **body})
    assert 400 <= response.status_code < 500 and message in response.json()["error"]["message"]
    server.wait_until_idle()
