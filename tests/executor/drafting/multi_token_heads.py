"""Qwen3.5's multi-token head, made of transformers' layers and wired as vLLM and SGLang serve it.

transformers has no such head: it drops the `mtp.*` tensors.
"""

import copy
from types import SimpleNamespace

import torch

from tests.models.recent import FULL, disturb
from tests.models.tiny import edit_config, edit_tensors, tables_of
from tokenloom._backends.runner import Span


class TorchHead(torch.nn.Module):
    """Called as a language model is, it gives `head_logits`."""

    def __init__(self, target, passes=1):
        super().__init__()
        self.target, self.config, self.passes = target, target.config, passes
        self.get_input_embeddings = target.get_input_embeddings
        self.get_output_embeddings = target.get_output_embeddings
        config, width = copy.deepcopy(target.config), target.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        torch.manual_seed(1)
        self.mtp = mtp = type(target.model)(config)  # one layer and the final norm
        mtp.embed_tokens = None
        mtp.fc = torch.nn.Linear(2 * width, width, bias=False)
        mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = (copy.deepcopy(mtp.norm) for _ in range(2))
        for parameter in mtp.requires_grad_(False).eval().parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * 0.2
        disturb(mtp)
        for parameter in mtp.parameters():
            parameter.copy_(parameter.bfloat16())

    def add_to(self, folder, dtype=torch.bfloat16):
        own = {f"mtp.{name}": each.to(dtype) for name, each in self.mtp.state_dict().items()}
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors | own)
        edit_config(folder, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
        return self

    def set_experts_implementation(self, name):
        self.target.set_experts_implementation(name)
        self.mtp.set_experts_implementation(name)

    def forward(self, ids):
        states = self._features(ids)
        for _ in range(self.passes):
            ids = ids.roll(-1, 1)
            states = self._states(ids, states)
        return SimpleNamespace(logits=self.target.lm_head(states))

    def logits(self, tokens, guesses):
        """For the token after `tokens` and then `guesses`."""
        ids = torch.tensor([[*tokens, *guesses]])
        features = self._features(ids[:, : len(tokens) - 1])
        for end in range(len(tokens), ids.shape[1] + 1):
            features = torch.cat([features, self._states(ids[:, 1:end], features)[:, -1:]], 1)
        return self.target.lm_head(features[0, -1])

    def _features(self, ids):
        return self.target.model(ids, use_cache=False).last_hidden_state

    def _states(self, following, features):
        mtp, embedded = self.mtp, self.target.model.embed_tokens(following)
        joined = torch.cat([mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(features)], -1)
        return mtp(inputs_embeds=mtp.fc(joined), use_cache=False).last_hidden_state


def head_logits(model, tokens, passes=1):
    """At every position. The first token also follows the last, and each pass reads the one before it."""
    head, rows = model.eagle_head.runner, list(range(len(tokens)))
    pages, groups = tables_of(model.groups, len(tokens))
    model.runner.forward([Span(tokens, 0, pages, groups=groups)], [])
    features = model.runner.retained(pages, 0, len(tokens))
    for _ in range(passes):
        tokens = tokens[1:] + tokens[:1]
        head.forward([Span(tokens, 0, pages, supplied=features)], rows)
        features = head.raw_states(0, len(rows))
    return head.logits(0, len(rows)).copy()
