"""Short ways to write the larger pieces of a graph."""

from tokenloom._graph.ops import Attend, Experts, Normalize, Rotate, Route, StoreKv, split


def attention(qkv, heads):
    """The small ops that a back end fuses into `heads`, on queries, keys and values that lie side by side."""
    dim = heads.dim
    queries, keys, values = split(qkv, [heads.queries * dim, heads.keys * dim, heads.keys * dim])

    def prepared(x, norm):
        x = Normalize(x, norm) if norm else x
        return Rotate(x, dim, heads.rope) if heads.rope else x

    kv = StoreKv(prepared(keys, heads.key_norm), values, dim)
    options = heads.scale, heads.window, heads.causal, heads.distance_bias
    return Attend(prepared(queries, heads.query_norm), kv, *options)


def mixture_of(x, router, experts, chosen, renormalize):
    return Experts("experts", x, Route(x, router, chosen, renormalize), experts)
