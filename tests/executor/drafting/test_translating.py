"""Two models that know the same text and cut it differently, with tokenizers of both common kinds."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tests.executor.fake_runner import FakeRunner
from tests.executor.harness import Harness
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.drafting.translating import TranslatingDrafter
from tokenloom._protocol.config import PAGE_TOKENS

WORDS = [
    "the",
    "of",
    "a",
    "stone",
    "river",
    "lantern",
    "quietly",
    "harbour",
    "1871",
    "naïve",
    "灯",
    "🙂",
    ".",
]
TEXT = " ".join(random.Random(0).choices(WORDS, k=900))
VOCAB_SIZE = 400


def save_tokenizer(folder, kind, size):
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=kind == "pieces"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:  # as Llama 2's, which puts a space before every text
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator([f" {word}" if kind == "bytes" else word for word in WORDS[:10]], trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


class Reciter(FakeRunner):
    """Reads its context from its pages, and goes on with the longest token that continues it in `TEXT`."""

    def __init__(self, tokenizer, page_count):
        super().__init__(page_count, VOCAB_SIZE)
        self.rows = self.longest = 0
        self._spell = tokenizer.token_bytes
        self._ids = {self._spell(id): id for id in range(VOCAB_SIZE)}

    def forward(self, spans, outputs):
        contexts = []
        for tokens, start, pages, *_ in spans:
            for position, token in enumerate(tokens, start):
                self._pages[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = token
            known = [token for page in pages for token in self._pages[page]]
            contexts += [known[max(end - 40, 1) : end + 1] for end in range(start, start + len(tokens))]
            self.rows, self.longest = self.rows + len(tokens), max(self.longest, start + len(tokens))
        self._outputs = [contexts[row] for row in outputs]

    def logits(self, first, count):
        logits = np.zeros((count, VOCAB_SIZE), np.float32)
        for row, context in zip(logits, self._outputs[first:], strict=False):
            _, _, rest = TEXT.encode().partition(b"".join(map(self._spell, context)))
            row[next(self._ids[rest[:size]] for size in range(12, -1, -1) if rest[:size] in self._ids)] = 30
        return logits


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("kinds", [("bytes", "pieces"), ("pieces", "bytes")], ids="-for-".join)
def test_text_carries_the_drafts_through_a_full_context_and_a_short_pool(tmp_path, kinds, temperature):
    own = save_tokenizer(tmp_path / "own", kinds[0], 300)
    target = save_tokenizer(tmp_path / "target", kinds[1], VOCAB_SIZE)
    runner = Reciter(own, 21)  # enough for three requests
    draft = SimpleNamespace(runner=runner, vocab_size=VOCAB_SIZE, context_length=200, page_count=21)
    drafter = TranslatingDrafter(draft, own, target, VOCAB_SIZE, 4)
    drafter.weighs_own_drafts = True  # so that n-grams do not stand in for it
    harness = Harness(Reciter(target, 256), VOCAB_SIZE, 256, speculator=Speculator(drafter, lambda: 0.0))
    tokens, lengths = target.encode(TEXT), (300, 50, 70, 90)
    replies = [harness.submit(tokens[:length], 150, temperature=temperature) for length in lengths]
    harness.drain()
    for length, reply in zip(lengths, replies, strict=True):
        assert TEXT.startswith(target.decode(tokens[:length] + reply.tokens, False).rstrip("\ufffd"))
        assert reply.drafts.accepted > 20 and reply.drafts.accept_rate > 0.6
    assert sum(reply.drafts.accept_length > 2 for reply in replies) >= 3  # the other waits for pages
    assert 150 < runner.longest <= 200
