from tokenloom._executor.drafting.interface import DraftRequest
from tokenloom._executor.drafting.ngram import NgramDrafter, ReplyStore
from tokenloom._protocol.worker import Sampling, Submit

GREEDY = (0.0, -1, 1.0, 0.0, 0, 0)


def start(drafter, prompt, salt=None, caller=""):
    owner = {"cache_salt": salt, "caller": caller}
    drafter.add(Submit(id=0, prompt=prompt, max_new_tokens=99, sampling=Sampling(seed=0), **owner))


def propose(drafter, tokens, least_chance=0.0):
    [draft] = drafter.propose([DraftRequest(0, tokens, [], 4, GREEDY, least_chance, None)], lambda count: [])
    return draft.tokens


def draft(tokens, drafter=None, salt=None, caller="", **options):
    drafter = drafter or NgramDrafter(4)
    start(drafter, tokens, salt, caller)
    return propose(drafter, tokens, **options)


def test_the_longest_match_wins_over_the_latest():
    assert draft([1, 2, 3, 10, 11, 12, 13, 9, 3, 20, 1, 2, 3]) == [10, 11, 12, 13]


def test_no_match_gives_no_draft():
    assert draft([1, 2, 3]) == draft([1]) == []


def test_a_loop_is_continued_past_the_end():
    assert draft([7, 0xD800, 200_000, 0xD800, 200_000]) == [0xD800, 200_000, 0xD800, 200_000]


def test_under_load_only_a_long_match_is_drafted():
    text = list(range(40))
    assert draft([*text, 0, 1], least_chance=0.7) == []
    assert draft([*text, *text[:25]], least_chance=0.7) == [25, 26, 27, 28]


def test_earlier_replies_serve_their_own_salt_until_a_flush():
    drafter = NgramDrafter(4)
    start(drafter, [50, 51, 52, 53, 54], "a")
    drafter.remove(0, [50, 51, 52, 53, 54, 1, 2, 3, 4, 5])
    assert draft([1, 2, 3], drafter, "a") == [4, 5]
    assert draft([50, 51, 52], drafter, "a") == []
    assert draft([1, 2, 3], drafter, "b") == draft([1, 2, 3], drafter) == []
    drafter.flush()
    assert draft([1, 2, 3], drafter, "a") == []


def test_the_store_drops_its_oldest_replies():
    store = ReplyStore(max_tokens=12)
    for salt, reply in [("a", "abcde"), ("b", "abcxy"), ("b", "uvabcz")]:
        store.add(salt, reply)
    assert store.find("a", "abc") is None
    assert store.find("b", "bcx") == ("abcxy", 4)
    store.add("b", "12345")
    assert store.find("b", "bcx") is None
    assert store.find("b", "abc") == ("uvabcz", 5)


def test_one_caller_neither_reads_nor_crowds_out_the_replies_of_another():
    drafter = NgramDrafter(4)
    start(drafter, [50], caller="ann")
    drafter.remove(0, [50, 1, 2, 3, 4, 5])
    for _ in range(20):
        start(drafter, [50], caller="bob")
        drafter.remove(0, list(range(100, 4200)))
    assert draft([1, 2, 3], drafter, caller="bob") == []
    assert draft([1, 2, 3], drafter, caller="ann") == [4, 5]
