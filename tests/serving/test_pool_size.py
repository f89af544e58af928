from types import SimpleNamespace

from tokenloom._models.budget import Budget
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import EngineConfig

MIB = 1 << 20


def test_a_pool_that_cannot_hold_a_whole_context_leaves_room_for_the_widest_logits():
    def free_beside_pool(available):
        backend = SimpleNamespace(
            page_bytes=lambda: MIB, weight_bytes=lambda: 0, available_bytes=lambda: available
        )
        pool = Budget([backend], CacheGroups()).choose(EngineConfig(model_path="m"), 1 << 20, 262_144)
        return available - pool.pages * MIB

    assert 256 * MIB + 100 * MIB < free_beside_pool(2000 * MIB) <= 256 * MIB + 128 * MIB
    assert free_beside_pool(200 * MIB) == 184 * MIB  # a model that only just fits still starts
