"""A second tier and a peer for the simulator, which checks every page that they bring."""

from tokenloom._protocol.config import PAGE_TOKENS


class Outside:
    """With `rng`, pages trickle in, transfers break off, and kept pages are claimed and let go.

    Without it the tier answers at once, and the peer does nothing until a test calls `deliver`.
    """

    def __init__(self, sim, rng=None):
        self.stored = {}  # by digest: what the cache evicted
        self.states = {}  # likewise, by the digest of the page before
        self.coming = {}  # by id: whether the tier is the source, and the pages yet to come
        self.finishes = {}
        self._coming_states = {}
        self._sim, self._rng, self._scheduler = sim, rng, sim.scheduler
        sim.outside = sim.scheduler.exchange.supplier = self
        sim.scheduler.watch(self)

    def may_supply(self, sequence, first_page):
        has_whole_page = first_page < sequence.reuse_limit // PAGE_TOKENS
        return _has_peer(sequence) or (has_whole_page and sequence.digest(first_page) in self.stored)

    def start(self, sequence, first_page):
        assert sequence.id not in self.coming
        sim, pages, state = self._sim, [], None
        for index in range(first_page, sequence.reuse_limit // PAGE_TOKENS):
            if _has_peer(sequence):
                pages.append([sim.right_contents(sequence.id, index), *sim.right_block(sequence.id, index)])
            elif sequence.digest(index) in self.stored:
                pages.append(self.stored[sequence.digest(index)])
            else:
                break
        while sim.groups.state_pages and pages and not state:
            end = first_page + len(pages)
            state = self.states.get(sequence.digest(end - 1))
            if _has_peer(sequence):
                state = sim.right_state(sequence.id, end * PAGE_TOKENS)
            if not state:
                pages.pop()
        self.coming[sequence.id] = not _has_peer(sequence), pages
        self._coming_states[sequence.id] = state

    def cancel(self, sequence):
        del self.coming[sequence.id]

    def ended(self, sequence_id, finish):
        assert sequence_id not in self.finishes
        assert sequence_id not in self.coming
        self.finishes[sequence_id] = finish

    def cached(self, node):
        assert len(node.key) == PAGE_TOKENS

    def released(self, path):
        assert all(node.digest for node in path)

    def evicting(self, nodes):
        for node in nodes:
            pages = [node.page, *(node.block.pages if self._sim.groups.window_pages else ())]
            self.stored[node.digest] = list(map(self._sim.contents, pages))

    def snapshot_cached(self, node):
        assert node.digest and node.snapshots[()]

    def snapshots_evicting(self, nodes):
        self.states |= {
            node.digest: list(map(self._sim.contents, node.snapshots[()].pages)) for node in nodes
        }

    def cleared(self):
        self.stored.clear()
        self.states.clear()

    def deliver(self, id, count, stop=False):
        is_cached, pages = self.coming[id]
        sequence, width = self._scheduler.sequences[id], self._sim.groups.window_pages
        if count := min(count, len(pages)):
            vacant = self._scheduler.exchange.vacant_pages(id, count)
            for index, page in enumerate(vacant, sequence.computed // PAGE_TOKENS):
                block = sequence.groups.window[index * width : (index + 1) * width] if width else []
                self._sim.write_all([page, *block], pages.pop(0))
            if vacant:
                self._scheduler.fill(id, len(vacant), is_cached)
            stop = stop or not vacant
        if not pages and (state := self._coming_states.pop(id)):
            for vacant in self._scheduler.vacant_states(id):
                self._sim.write_all(vacant, state)
            self._scheduler.fill_state(id, is_cached)
        if stop or not pages:
            del self.coming[id]
            self._scheduler.stop_receiving(id)

    def settle(self):
        rng = self._rng
        assert self.coming.keys() == self._scheduler.exchange.receiving.keys()
        for id, (is_cached, pages) in list(self.coming.items()):
            if rng:
                self.deliver(id, rng.randrange(3), stop=rng.random() < 0.1)
            elif is_cached:
                self.deliver(id, len(pages))
        for id, sequence in list(self._scheduler.exchange.kept.items()):
            for index in range(sequence.computed // PAGE_TOKENS):
                assert self._sim.contents(sequence.pages[index]) == self._sim.right_contents(id, index)
                width = self._sim.groups.window_pages
                block = sequence.groups.window[index * width : (index + 1) * width] if width else []
                assert list(map(self._sim.contents, block)) == self._sim.right_block(id, index)
            end = sequence.prompt_reuse_limit // PAGE_TOKENS * PAGE_TOKENS
            if state := self._scheduler.exchange.offered_state(sequence, end):
                assert list(map(self._sim.contents, state)) == self._sim.right_state(id, end)
            if rng and rng.random() < 0.2:
                self._scheduler.release_kept(id)
            elif rng and rng.random() < 0.2:
                sequence.is_claimed = True


def _has_peer(sequence):
    return sequence.bootstrap_room is not None and not sequence.is_offered and sequence.started_at is None
