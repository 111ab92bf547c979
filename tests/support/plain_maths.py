"""Each drafter's maths on whole sequences, without a cache. Nothing here comes from spec_exec."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tiny_models import oracle


class Statement:
    def __init__(self, target, drafter):
        self.target = oracle(target).requires_grad_(False)
        self.final_norm, self.target.model.norm = self.target.model.norm, torch.nn.Identity()
        config = json.loads((drafter / "config.json").read_text())
        self.config = config | config.get("transformer_layer_config", {})
        self.config |= {key: x for key, x in config.get("dflash_config", {}).items() if x is not None}
        stored = load_file(drafter / "model.safetensors")
        self.w = {name.removeprefix("model."): x.float() if x.is_floating_point() else x for name, x in stored.items()}
        self.embedding = self.w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)
        self.head = self.w.get("lm_head.weight", self.target.lm_head.weight)

    def states(self, text, taps):
        """Of every position before the anchor."""
        hidden = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        return [hidden[tap][0] for tap in taps]

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.config["rms_norm_eps"])

    def by_target_id(self, logits):
        if "d2t" not in self.w:
            return logits
        wide = torch.full((len(self.embedding),), -torch.inf)
        wide[torch.arange(len(logits)) + self.w["d2t"]] = logits
        return wide

    def attend(self, name, x, sources, visible):
        """Queries from `x`, which is the end of `sources`. Row j of those is at position j."""
        dim = self.config["head_dim"]
        q, k, v = (self.linear(f"{name}.{p}_proj", x if p == "q" else sources).unflatten(1, (-1, dim)) for p in "qkv")
        if f"{name}.q_norm.weight" in self.w:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        rope = self.config["rope_parameters"]
        turned = rope.get("rope_dim") or int(dim * self.config.get("partial_rotary_factor", 1))
        angles = torch.arange(len(k))[:, None] * rope.get("sliding_attention", rope)["rope_theta"] ** (
            -torch.arange(0, turned, 2) / turned
        )
        turn = torch.polar(torch.ones_like(angles), angles)[:, None]

        def rotate(heads):
            heads, still = heads[..., :turned], heads[..., turned:]
            adjacent = False in (self.config.get("is_neox_style"), self.config.get("rope_is_neox_style"))
            pair = (heads[..., ::2], heads[..., 1::2]) if adjacent else heads.chunk(2, -1)
            return torch.cat([torch.view_as_real(torch.complex(*pair) * turn[-len(heads) :]).flatten(2), still], 2)

        heads = [each.transpose(0, 1) for each in (rotate(q), rotate(k), v)]
        heads[2] = heads[2] * self.config.get("attention_value_scale", 1)
        if f"{name}.attention_sink_bias" in self.w:  # one more key, of zeros, whose score is the sink
            sinks = self.w[f"{name}.attention_sink_bias"][:, None, None].expand(-1, len(x), 1)
            visible = torch.cat([torch.where(visible, 0, -torch.inf).expand(len(sinks), -1, -1), sinks], 2)
            heads[1:] = [F.pad(each, (0, 0, 0, 1)) for each in heads[1:]]
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=visible, enable_gqa=True)
        return self.linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def add_mlp(self, name, x):
        normed = self.norm(f"{name}.post_attention_layernorm", x)
        y = self.convolve(f"{name}.mlp_conv", 0, normed, normed)
        gated = F.silu(self.linear(f"{name}.mlp.gate_proj", y)) * self.linear(f"{name}.mlp.up_proj", y)
        return x + self.convolve(f"{name}.mlp_conv", 1, self.linear(f"{name}.mlp.down_proj", gated), normed)

    def convolve(self, name, side, x, normed):
        """DFlash2's convolution of a sublayer's input (side 0) or output (1). `normed` is that input."""
        if f"{name}.base_kernel" not in self.w:
            return x
        base, y = self.w[f"{name}.base_kernel"][side], torch.zeros_like(x)
        for slot in range(len(x)):
            by_group = self.linear(f"{name}.kernel_projection", normed[slot]).view(2, len(base), -1)[side]
            for lag in range(min(len(base), slot + 1)):
                y[slot] += (base[lag] + by_group[lag].repeat_interleave(self.config["conv_group_size"])) * x[slot - lag]
        return y

    def base_logits(self, h):
        logits = self.head @ h * self.config.get("output_multiplier", self.config.get("logit_scale", 1))
        cap = self.config.get("final_logit_softcapping")
        return cap * torch.tanh(logits / cap) if cap else logits

    def select(self, h, token, logits):
        """DFlash2's logits for the draft after `token`."""
        if "selector_rank" not in self.config:
            return logits
        names = (f"candidate_selector.{role}_codebook" for role in ("predecessor", "successor"))
        before, after = (self.w.get(name, self.w.get(f"{name}.weight")) for name in names)
        edges = after @ (before[token] * self.linear("candidate_selector.hidden_projection", h))
        worst = logits.sort().values[-self.config["selector_top_k"]]
        return torch.where(logits >= worst, logits + edges, -torch.inf)

    def block(self, text, drafts, *, taps, width, fill_in=False, sees=lambda *_: True, mask=None):
        """Each draft's logits. `sees(layer, anchor, query, key)` takes positions."""
        anchor, mask = len(text) - 1, self.embedding[254] if mask is None else mask
        context = self.norm("hidden_norm", self.linear("fc", torch.cat(self.states(text, taps), 1)))
        x = torch.stack([self.embedding[text[-1]], *[mask] * (width - 1)]) * self.config.get("input_embedding_scale", 1)
        for layer in range(self.config["num_hidden_layers"]):
            name, keys = f"layers.{layer}", range(anchor + width)
            visible = torch.tensor([[sees(layer, anchor, query, key) for key in keys] for query in keys[anchor:]])
            normed = self.norm(f"{name}.input_layernorm", x)
            y = self.convolve(f"{name}.attention_conv", 0, normed, normed)
            y = self.attend(f"{name}.self_attn", y, torch.cat([context, y]), visible)
            x = self.add_mlp(name, x + self.convolve(f"{name}.attention_conv", 1, y, normed))

        previous, state, logits = [text[-1]] * (1 + fill_in) + drafts, 0, []
        for h, token in zip(self.norm("norm", x), previous[:-1], strict=False):
            bias, state = self.markov(h, token, state) if self.config.get("markov_rank") else (0, 0)
            logits.append(self.by_target_id(self.select(h, token, self.base_logits(h)) + bias))
        return torch.stack(logits[fill_in:])

    def markov(self, h, token, state):
        m, kind = self.w["markov_head.markov_w1.weight"][token], self.config["markov_head_type"].lower()
        if kind == "gated":
            m = self.linear("markov_head.gate_proj", torch.cat([h, m])).sigmoid() * m
        if kind == "rnn":
            g, c, o = self.linear("markov_head.joint_proj", torch.cat([state + 0 * m, m, h])).chunk(3)
            m, state = o.tanh(), g.sigmoid() * state + (1 - g.sigmoid()) * c.tanh()
        return self.linear("markov_head.markov_w2", m), state

    def eagle3(self, text, drafts, *, taps, final=False):
        """The logits after the anchor, and after each of `drafts`."""
        states, flag, logits = self.states(text, taps), self.config.get, []
        if final:
            states[-1] = self.final_norm(states[-1])
        if flag("fc_norm"):
            states = [self.norm(f"fc_norm.{index}", state) for index, state in enumerate(states)]
        g = self.linear("fc", torch.cat(states, 1)) if "fc.weight" in self.w else states[0]
        for count in range(len(drafts) + 1):
            embedded = self.norm("layers.0.input_layernorm", self.embedding[text[1:] + drafts[:count]])
            visible, normed = torch.ones(len(g), len(g)).tril().bool(), self.norm("layers.0.hidden_norm", g)
            y, x = torch.cat([embedded, normed], 1), normed if flag("norm_before_residual") else g
            for layer in range(self.config["num_hidden_layers"]):
                y = self.norm(f"layers.{layer}.input_layernorm", x) if layer else y
                x = self.add_mlp(f"layers.{layer}", x + self.attend(f"layers.{layer}.self_attn", y, y, visible))
            logits.append(self.by_target_id(self.base_logits(self.norm("norm", x[-1]))))
            passes_normed = flag("eagle_config", {}).get("return_hidden_post_norm")
            g = torch.cat([g, self.norm("norm", x[-1:]) if passes_normed else x[-1:]])
        return torch.stack(logits)


class MtpStatement(Statement):
    """The modules' layers are transformers' own: to it, they are further layers of the model."""

    def __init__(self, folder):
        super().__init__(folder, folder)
        self.depth, self.count = self.config["num_hidden_layers"], self.config["num_nextn_predict_layers"]
        options = {"num_hidden_layers": self.depth + self.count, "dtype": torch.float32, "attn_implementation": "eager"}
        self.longer = AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False).model

    def module(self, index, tokens, states):
        name = f"layers.{self.depth + index}"
        joined = torch.cat([self.norm(f"{name}.enorm", self.embedding[tokens]), self.norm(f"{name}.hnorm", states)], 1)
        x, causal = self.linear(f"{name}.eh_proj", joined)[None], torch.full((len(tokens),) * 2, -torch.inf).triu(1)
        rotary = self.longer.rotary_emb(x, torch.arange(len(tokens))[None])
        x = self.longer.layers[self.depth + index](x, attention_mask=causal[None, None], position_embeddings=rotary)
        return self.norm(f"{name}.shared_head.norm", x[0])

    def vanilla(self, text, drafts):
        """Module k pairs token j + k with module k - 1's output for row j."""
        states, logits = self.final_norm(self.states(text, [self.depth])[0]), []
        for k in range(1, len(drafts) + 1):
            states = self.module((k - 1) % self.count, (text + drafts)[k : k + len(states)], states)
            logits.append(self.head @ states[-1])
        return torch.stack(logits)

    def eagle_style(self, text, drafts):
        states = self.final_norm(self.states(text, [self.depth])[0])
        for count in range(len(drafts)):
            states = torch.cat([states, self.module(0, text[1:] + drafts[:count], states)[-1:]])
        return states[-len(drafts) :] @ self.head.T
