"""How many real JSON schemas are accepted without `strict`, and whether what is enforced of them holds.

    python benchmarks/schemas.py SCHEMAS.jsonl

Each line has a `source` and a `schema`. Every accepted schema is compiled as a worker compiles it, random
walks through its grammar give documents, and the `jsonschema` package checks those against the original.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

import jsonschema
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tokenloom import RequestError
from tokenloom._frontend.requests.schemas import enforceable, with_real_dates
from tokenloom._grammars.definition import compile_definition, definition_of
from tokenloom._protocol.worker import Grammar

END = 256
LONGEST_DOCUMENT = 2000  # bytes
ASCII = [*range(32, 127), END]
# A walk that likes these ends its strings, numbers and containers soon.
WEIGHTS = {ord('"'): 40, ord("}"): 25, ord("]"): 25, ord(","): 25, END: 1000}


class Bytes:
    eos_token_id, bos_token_id = END, None
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = (END,)

    def __call__(self, text: str | bytes) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


def compiled(schema: object) -> LLMatcher:
    definition = definition_of(Grammar("json_schema", with_real_dates(json.dumps(schema))))
    return compile_definition("json_schema", definition, LLTokenizer(TokenizerWrapper(Bytes()), slices=[]))


def documents(matcher: LLMatcher, count: int) -> list[object]:
    """Those of `count` seeded walks that end."""
    found = []
    for seed in range(count):
        walk, pick, text = matcher.deep_copy(), random.Random(seed), bytearray()
        while not walk.is_stopped() and len(text) < LONGEST_DOCUMENT:
            mask = walk.compute_logit_bias()
            allowed = [byte for byte in ASCII if mask[byte]] or [byte for byte in range(END) if mask[byte]]
            [byte] = pick.choices(allowed, [WEIGHTS.get(byte, 1) for byte in allowed]) if allowed else [END]
            walk.consume_token(byte)
            text += bytes([byte] if byte != END else [])
        if walk.is_stopped() and not walk.is_error():
            found.append(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))
    return found


def faults(schema: object, document: object, relaxed: list[str]) -> list[str]:
    """What the document breaks, with each relaxed keyword read as loosely as it may have been enforced."""
    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    loose = {keyword: lambda *_: () for keyword in relaxed}
    if "patternProperties" in relaxed:
        loose["additionalProperties"] = lambda *_: ()
    if relaxed:  # a branch that lost a keyword may now overlap another
        loose["oneOf"] = base.VALIDATORS["anyOf"]
    # The class is chosen anew wherever a part names its `$schema`.
    plain = (
        {key: value for key, value in schema.items() if key != "$schema"}
        if isinstance(schema, dict)
        else schema
    )
    validator = jsonschema.validators.extend(base, loose)(plain)
    return [f"{error.validator}: {error.message[:200]}" for error in validator.iter_errors(document)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--documents", type=int, default=10, help="for each schema (default: 10)")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text("utf-8-sig").splitlines() if line.strip()]
    counts: Counter[str] = Counter()
    keywords: Counter[str] = Counter()
    for row in rows:
        try:
            schema, relaxed = enforceable(row["schema"], strict=False)
            matcher = compiled(schema)
        except RequestError as error:
            counts["refused"] += 1
            print(f"refused  {row['source']}: {error}")
            continue
        counts["as it is" if schema is row["schema"] else "relaxed" if relaxed else "rewritten"] += 1
        keywords.update(relaxed)
        for document in documents(matcher, arguments.documents):
            counts["documents"] += 1
            if found := faults(row["schema"], document, relaxed):
                counts["invalid"] += 1
                print(f"invalid  {row['source']}: {found[0]}")
    accepted = len(rows) - counts["refused"]
    kinds = ", ".join(f"{counts[kind]} {kind}" for kind in ("as it is", "rewritten", "relaxed"))
    print(f"Accepted {accepted} of {len(rows)} ({accepted / len(rows):.1%}): {kinds}.")
    print("Relaxed:", ", ".join(f"{keyword} in {count}" for keyword, count in keywords.most_common()))
    print(f"{counts['invalid']} of {counts['documents']} documents break what was enforced.")
    return 1 if counts["invalid"] else 0


if __name__ == "__main__":
    sys.exit(main())
