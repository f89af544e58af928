import cohere

from tests.api.dialects.clients import DOCUMENTS, KEY, TOO_LONG, URL

question = {"model": "rerank", "query": "Where is Paris?"}
ranked = (
    cohere.ClientV2(KEY, base_url=URL).rerank(**question, documents=[*DOCUMENTS, TOO_LONG], top_n=2).results
)
assert len(ranked) == 2 and ranked[0].index == 1 and ranked[0].relevance_score > ranked[1].relevance_score

objects = [{"text": text} for text in DOCUMENTS]
best = (
    cohere.Client(KEY, base_url=URL).rerank(**question, documents=objects, return_documents=True).results[0]
)
assert (best.document.text, best.relevance_score) == (DOCUMENTS[1], ranked[0].relevance_score)
