"""The drafters of `foreign_models` on whole sequences, without a cache. Their layers are transformers' own.

A block drafter's context is rows like any others, whose input to attention is replaced. Nothing comes from spec_exec.
"""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


class Statement:
    def __init__(self, target, donor, folder):
        self.target, self.donor, self.body = target, donor, donor.model
        self.w = {name: value.float().clone() for name, value in load_file(folder / "model.safetensors").items()}
        self.family, self.confidences = donor.config.model_type, []

    def states(self, text):
        """Every layer's output at each position before the anchor, and then the last after the final norm."""
        body, outputs = self.target.get_decoder(), []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
            for layer in body.layers
        ]
        last = body(input_ids=torch.tensor([text[:-1]]), use_cache=False).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return outputs, last

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T

    def norm(self, name, x, offset=0):
        return F.rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"] + offset, 1e-6)

    def run_layers(self, x, visible, attended=None):
        """`attended(normed)` gives attention another input."""
        positions, mask = (
            torch.arange(len(x))[None],
            torch.zeros(visible.shape).masked_fill(~visible, -1e30)[None, None],
        )
        named = {"attention_mask": mask, "position_ids": positions}
        if self.family == "deepseek_v4":
            rotary = {"main": self.body.rotary_emb(x, positions, "main")}
            named["attention_mask"] = {"sliding_attention": mask}
        elif self.family == "gemma4_text":
            rotary, named["shared_kv_states"] = self.body.rotary_emb(x, positions, "full_attention"), {}
        else:
            rotary = self.body.rotary_emb(x, positions)
        for layer in self.body.layers:
            hook = layer.input_layernorm.register_forward_hook(lambda _, __, y: attended(y[0])[None] if attended else y)
            x = layer(x[None].contiguous(), position_embeddings=rotary, **named)[0]
            hook.remove()
        return x

    def collapse(self, prefix, streams):
        numbers = F.rms_norm(streams.flatten(1), [streams[0].numel()], eps=1e-6) @ self.w[f"{prefix}hc_head_fn"].T
        shares = (numbers * self.w[f"{prefix}hc_head_scale"] + self.w[f"{prefix}hc_head_base"]).sigmoid() + 1e-6
        return torch.einsum("rs,rsh->rh", shares, streams)

    def run_block(self, context, embedded, window=1 << 20):
        anchor, length = len(context), len(context) + len(embedded)
        x = torch.cat([embedded.new_zeros(anchor, *embedded.shape[1:]), embedded])
        visible = (torch.arange(length) >= anchor - window).expand(length, -1)
        return self.run_layers(x, visible, lambda y: torch.cat([context, y[anchor:]]))[anchor:]

    def add_heads(self, logits, states, previous, prefix=""):
        if f"{prefix}markov_head.markov_w1.weight" not in self.w:
            return logits
        m = self.w[f"{prefix}markov_head.markov_w1.weight"][previous]
        self.confidences.append(self.linear(f"{prefix}confidence_head.proj", torch.cat([states, m], 1)).sigmoid()[:, 0])
        return logits + self.linear(f"{prefix}markov_head.markov_w2", m)

    def v4_dspark(self, text, drafts):
        means = torch.cat([streams.mean(1) for streams in self.states(text)[0]], 1)
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", means))
        embedded = self.w["embed.weight"][[text[-1], 4, 4]][:, None].expand(-1, 4, -1)
        g = self.collapse("mtp.2.", self.run_block(context, embedded, window=6))
        return self.add_heads(self.linear("head", self.norm("mtp.2.norm", g)), g, text[-1:] + drafts[:-1], "mtp.2.")

    def gemma_logits(self, states):
        return 3 * (self.donor.lm_head(states) / 3).tanh()

    def gemma_block(self, text, drafts):
        context = self.norm("hidden_norm", self.linear("fc", torch.cat(self.states(text)[0], 1)))
        h = self.body.norm(self.run_block(context, self.body.embed_tokens(torch.tensor([text[-1], 4, 4]))))
        return self.add_heads(self.gemma_logits(h), h, text[-1:] + drafts[:-1])

    def k3(self, text, drafts):
        context = self.norm("context_norm", self.linear("context_proj", torch.cat(self.states(text)[0], 1)))
        h = self.norm(
            "final_norm", self.run_block(context, self.target.get_input_embeddings().weight[[text[-1], 4, 4]])
        )
        return self.add_heads(self.target.lm_head(h), h, text[-1:] + drafts[:-1])

    def feed_back(self, states, text, drafts, step, window=1 << 20):
        """Row j pairs a state with token j + 1, and the newest output is the next state."""
        for count in range(len(drafts)):
            visible = torch.ones(len(states), len(states)).tril().triu(1 - window).bool()
            states = torch.cat([states, step(torch.tensor(text[1:] + drafts[:count]), states, visible)[-1:]])
        return states[-len(drafts) :]

    def gemma_eagle3(self, text, drafts):
        def step(tokens, g, visible):
            token_half = self.norm("layers.0.input_layernorm", self.body.embed_tokens(tokens))
            return self.run_layers(
                g, visible, lambda _: torch.cat([token_half, self.norm("layers.0.hidden_norm", g)], 1)
            )

        features = self.linear("fc", torch.cat(self.states(text)[0], 1))
        return self.gemma_logits(self.body.norm(self.feed_back(features, text, drafts, step)))

    def qwen_mtp(self, text, drafts):
        def step(tokens, h, visible):
            token_half = self.norm("mtp.pre_fc_norm_embedding", self.target.get_input_embeddings()(tokens), 1)
            x = self.linear("mtp.fc", torch.cat([token_half, self.norm("mtp.pre_fc_norm_hidden", h, 1)], 1))
            return self.norm("mtp.norm", self.run_layers(x, visible), 1)

        return self.target.lm_head(self.feed_back(self.states(text)[1], text, drafts, step))

    def v4_mtp(self, text, drafts):
        def step(tokens, h, visible):
            e = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", self.w["embed.weight"][tokens]))
            return self.run_layers(self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", h)) + e[:, None], visible)

        streams = self.feed_back(self.states(text)[0][-1], text, drafts, step, window=6)
        return self.linear("head", self.norm("mtp.0.norm", self.collapse("mtp.0.", streams)))


def generated(model, prompt, count):
    """transformers' own greedy tokens."""
    tokens = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()
