"""Short ways to write the larger pieces of a graph."""

from tokenloom._graph.ops import (
    Activate,
    Attend,
    Convolve,
    DeltaRule,
    Experts,
    Linear,
    Multiply,
    Normalize,
    Rotate,
    Route,
    StoreKv,
    split,
)


def attention(qkv, heads):
    """The small ops that a back end fuses into `heads`, on queries, keys and values that lie side by side."""
    dim = heads.dim
    queries, keys, values = split(qkv, [heads.queries * dim, heads.keys * dim, heads.keys * dim])

    def prepared(x, norm):
        x = Normalize(x, norm) if norm else x
        return Rotate(x, dim, heads.rope) if heads.rope else x

    kv = StoreKv(prepared(keys, heads.key_norm), values, dim)
    options = heads.scale, heads.window, heads.causal, heads.distance_bias, heads.sinks
    return Attend(prepared(queries, heads.query_norm), kv, *options)


def mixture_of(x, router, experts, chosen, renormalize):
    return Experts("experts", x, Route(x, router, chosen, renormalize), experts)


def delta_net(x, parts, key_heads=2, heads=4, key_dim=12, value_dim=12, cycles_keys=False):
    """A Gated DeltaNet layer with seeded weights, up to its last product."""
    widths = [key_heads * key_dim, key_heads * key_dim, heads * value_dim]
    sizes = [sum(widths), heads * value_dim, heads, heads]
    mixed, gate, write, decay = split(Linear("in", x, [parts.projection(n, x.width) for n in sizes]), sizes)
    queries, keys, values = split(Activate(Convolve(mixed, parts.floats(sum(widths), 4)), "silu"), widths)
    constants = -abs(parts.floats(heads)), parts.floats(heads)
    rule = DeltaRule(values, queries, keys, decay, write, key_dim, value_dim, *constants, cycles_keys)
    return Multiply(Normalize(rule, parts.norm(value_dim)), Activate(gate, "silu"))
