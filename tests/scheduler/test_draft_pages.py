from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.worker import Output


def decoding(page_count):
    """A scheduler in the middle of a step of one sequence, which has one page."""
    sim = Simulator(page_count)
    id = sim.add(text(1, 20), 70)
    sim.step()
    [chunk] = sim.scheduler.plan(1.0).chunks
    assert len(chunk.pages) == 1
    return sim.scheduler, id, chunk.pages


def test_a_rejected_draft_gives_its_pages_back():
    scheduler, id, pages = decoding(page_count=4)
    assert scheduler.extend(id, 70) and len(pages) == 3
    scheduler.commit([Output(id, [1] * 15)], 2.0)
    assert len(pages) == 2
    scheduler.audit()


def test_drafts_leave_a_page_for_each_running_sequence():
    scheduler, id, _ = decoding(page_count=4)
    assert scheduler.borrow(3) == []
    assert len(scheduler.borrow(2)) == 2
    assert not scheduler.extend(id, 33)
    scheduler.commit([Output(id, [1])], 2.0)
    scheduler.audit()
