"""Tiny random EAGLE heads, and what they compute, in plain torch and without a cache."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, silu

HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB, DRAFT_VOCAB = 128, 96, 4, 2, 32, 301, 120
THETA, EPSILON = 500.0, 1e-5  # unlike the target's, so that using the wrong config shows
TARGET_LAYERS = 8

LAYOUTS = {
    "EAGLE": ("EAGLE", {}),
    "EAGLE without bias, two layers": ("EAGLE", {"bias": False, "num_hidden_layers": 2}),
    "EAGLE3": ("EAGLE3", {"draft_vocab_size": DRAFT_VOCAB}),
    "EAGLE3 with named layers": ("EAGLE3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}),
}


class TorchHead:
    def __init__(self, target, algorithm, **settings):
        self.target, self.algorithm = target, algorithm
        self.config = {
            "vocab_size": VOCAB,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "rope_theta": THETA,
            "rms_norm_eps": EPSILON,
        } | settings
        torch.manual_seed(1)
        self.weights = {
            name: (torch.randn(shape) * 0.1 + name.endswith("norm.weight")).half().float()
            for name, shape in self._shapes().items()
        }
        if "lm_head.weight" in self.weights:
            self.token_ids = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
            self.weights["d2t"] = self.token_ids - torch.arange(DRAFT_VOCAB)
            self.weights["t2d"] = torch.isin(torch.arange(VOCAB), self.token_ids)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {name: x.half() if x.is_floating_point() else x for name, x in self.weights.items()}
        save_file(tensors, folder / "model.safetensors")
        return {"speculative_algorithm": self.algorithm, "speculative_draft_model_path": str(folder)}

    def logits(self, tokens, guesses=()):
        """Over the target's vocabulary, for the token after `tokens` and then `guesses`."""
        features = self._features(tokens[:-1])
        following = list(tokens[1:])
        for guess in guesses:
            features = torch.cat([features, self._states(following, features)[-1:]])
            following.append(guess)
        state = self._states(following, features)[-1]
        if self.algorithm == "EAGLE3":
            state = self._norm("norm", state)
        if "lm_head.weight" not in self.weights:
            return self.target.lm_head(state)
        return torch.full([VOCAB], -torch.inf).index_put([self.token_ids], self._linear("lm_head", state))

    def _features(self, tokens):
        states = self.target.model(torch.tensor([tokens]), output_hidden_states=True)
        if self.algorithm == "EAGLE":
            return states.last_hidden_state[0]
        layers = self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids", [1, 3, 4])
        return self._linear("fc", torch.cat([states.hidden_states[layer + 1][0] for layer in layers], -1))

    def _states(self, tokens, features):
        embedded = self.target.model.embed_tokens(torch.tensor(tokens))
        if self.algorithm == "EAGLE3":
            pair = [
                self._norm("midlayer.input_layernorm", embedded),
                self._norm("midlayer.hidden_norm", features),
            ]
            return self._layer("midlayer", features, torch.cat(pair, -1))
        x = self._linear("fc", torch.cat([embedded, features], -1))
        for index in range(self.config["num_hidden_layers"]):
            layer = f"layers.{index}"
            x = self._layer(layer, x, self._norm(f"{layer}.input_layernorm", x) if index else x)
        return x

    def _layer(self, layer, x, attended):
        q, k, v = (
            self._linear(f"{layer}.self_attn.{name}_proj", attended).view(len(x), -1, DIM).transpose(0, 1)
            for name in "qkv"
        )
        k, v = (part.repeat_interleave(HEADS // KV_HEADS, 0) for part in (k, v))
        scores = _rotate(q) @ _rotate(k).mT / DIM**0.5 + torch.full([len(x)] * 2, -torch.inf).triu(1)
        x = x + self._linear(f"{layer}.self_attn.o_proj", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
        y = self._norm(f"{layer}.post_attention_layernorm", x)
        gated = silu(self._linear(f"{layer}.mlp.gate_proj", y)) * self._linear(f"{layer}.mlp.up_proj", y)
        return x + self._linear(f"{layer}.mlp.down_proj", gated)

    def _linear(self, name, x):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return rms_norm(x, [HIDDEN], self.weights[f"{name}.weight"], EPSILON)

    def _shapes(self):
        if self.algorithm == "EAGLE3":
            layers, attended = ["midlayer"], 2 * HIDDEN
            norms = ["midlayer.input_layernorm", "midlayer.hidden_norm", "norm"]
            shapes = {"fc.weight": (HIDDEN, 3 * HIDDEN)}
            if "draft_vocab_size" in self.config:
                shapes["lm_head.weight"] = (DRAFT_VOCAB, HIDDEN)
        else:
            layers, attended = (
                [f"layers.{index}" for index in range(self.config["num_hidden_layers"])],
                HIDDEN,
            )
            norms = [f"{layer}.input_layernorm" for layer in layers[1:]]
            shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN)}
            if self.config.get("bias", True):
                shapes["fc.bias"] = (HIDDEN,)
        for layer in layers:
            norms.append(f"{layer}.post_attention_layernorm")
            shapes |= {
                f"{layer}.self_attn.q_proj.weight": (HEADS * DIM, attended),
                f"{layer}.self_attn.k_proj.weight": (KV_HEADS * DIM, attended),
                f"{layer}.self_attn.v_proj.weight": (KV_HEADS * DIM, attended),
                f"{layer}.self_attn.o_proj.weight": (HIDDEN, HEADS * DIM),
                f"{layer}.mlp.gate_proj.weight": (INNER, HIDDEN),
                f"{layer}.mlp.up_proj.weight": (INNER, HIDDEN),
                f"{layer}.mlp.down_proj.weight": (HIDDEN, INNER),
            }
        return shapes | {f"{name}.weight": (HIDDEN,) for name in norms}


def _rotate(x):
    angles = torch.arange(x.shape[1])[:, None] * THETA ** (-torch.arange(0, DIM, 2) / DIM)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)
