"""Answers a question from a few documents, with three models at one address: embed, rerank, then chat.

    pip install openai cohere
    tokenloom serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/rag.py "When does the library close on Saturday?"
"""

import argparse

import cohere
import openai

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

DOCUMENTS = [
    "On weekdays the library is open from 9 am to 8 pm.",
    "On Saturdays the library closes at 4 pm.",
    "The swimming pool closes at 6 pm on Saturdays.",
    "A library card is free for residents, and lets them borrow ten books.",
    "Garden waste is collected every second Tuesday.",
    "The number 12 bus leaves the station every twenty minutes.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="none")
    arguments = parser.parse_args()
    question = arguments.question
    client = openai.OpenAI(base_url=f"{arguments.url}/v1", api_key=arguments.api_key)
    ranker = cohere.ClientV2(base_url=arguments.url, api_key=arguments.api_key)

    # The vectors have length 1, so their dot product is their cosine.
    embedded = client.embeddings.create(model=EMBEDDER, input=[question, *DOCUMENTS])
    query, *vectors = (entry.embedding for entry in embedded.data)
    cosines = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    near = [document for _, document in sorted(zip(cosines, DOCUMENTS, strict=True), reverse=True)[:4]]

    ranked = ranker.rerank(model=RERANKER, query=question, documents=near, top_n=1)
    source = near[ranked.results[0].index]

    messages = [{"role": "user", "content": f"{source}\n\nAnswer in one sentence: {question}"}]
    reply = client.chat.completions.create(model=CHAT, messages=messages, temperature=0, max_tokens=40)
    print(f"Source: {source}\nAnswer: {reply.choices[0].message.content}")


if __name__ == "__main__":
    main()
