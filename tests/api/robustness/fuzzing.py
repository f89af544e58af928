"""Seeded damage to valid inputs. FUZZ_EFFORT=20 tries twenty times as many, and FUZZ_SEED others."""

import copy
import json
import os

import hypothesis
from hypothesis import strategies as st

EFFORT = int(os.environ.get("FUZZ_EFFORT", "1"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))

_EDGES = [0, -1, 1, 2, 3, 33, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, 10**400, 0.5, -0.5, 1e-300, 1e300]
_scalars = st.sampled_from([None, True, False, "", "\0", "\ud800", "(", float("nan"), float("inf"), *_EDGES])
json_values = st.recursive(
    _scalars | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def fuzz(examples, *strategies, **named):
    def decorate(test):
        settings = hypothesis.settings(
            max_examples=examples * EFFORT,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate],
        )
        return hypothesis.seed(SEED)(settings(hypothesis.given(*strategies, **named)(test)))

    return decorate


@st.composite
def damaged_bytes(draw, clean, within=None):
    """Bytes changed, dropped or added among the first `within`, or the end cut off."""
    data = bytearray(clean)
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(0, within or len(clean)))
        added = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"[" * 2000, b"9" * 30, b"-"]))
        data[place : place + draw(st.sampled_from([len(added), len(added), 0, 1, len(data)]))] = added
    return bytes(data)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def damaged_value(draw, clean):
    """One or two members, at any depth, replaced or dropped."""
    value = copy.deepcopy(clean)
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(value)):
            parent, key = places[draw(st.randoms(use_true_random=True)).randrange(len(places))]
            if draw(st.integers(0, 5)):
                parent[key] = draw(_scalars | json_values)
            else:
                del parent[key]
    return value


def damaged_json(clean):
    return damaged_value(clean).map(lambda value: json.dumps(value).encode()) | damaged_bytes(
        json.dumps(clean).encode()
    )


def damaged_safetensors(clean):
    end = 8 + int.from_bytes(clean[:8], "little")
    headers = damaged_json(json.loads(clean[8:end]))
    reframed = headers.map(lambda header: len(header).to_bytes(8, "little") + header + clean[end:])
    return reframed | damaged_bytes(clean, 8)
