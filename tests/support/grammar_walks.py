"""A byte vocabulary with markup tokens, and ways to follow a grammar over it without a model."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.samplers.grammar_compiler import GrammarCompiler

DSML = "\uff5cDSML\uff5c"
SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
SPECIAL_TOKENS = ["</s>", "[TOOL_CALLS]", SEPARATOR, '<|"|>', "<|open|>", "<|close|>", "<|sep|>"]
ADDED_TOKENS = ["<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>", "[ARGS]", DSML, "\n\n"]


class Walker:
    """A tokenizer and its grammar compiler."""

    def __init__(self):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(SPECIAL_TOKENS)
        backend.add_tokens(ADDED_TOKENS)
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
        self.eos = self.tokenizer.eos_token_id
        self.compiler = GrammarCompiler(self.tokenizer, len(self.tokenizer), [self.eos])

    def grammar(self, **guided):
        return self.compiler.start(self.compiler.compile(GuidedDecodingParams(**guided)), end_ids=(), preamble=None)

    def encode(self, text):
        """Returns the tokens of a text. A broken bar, as in `<tool¦_call>`, keeps its two sides apart."""
        return [token for piece in text.split("¦") for token in self.tokenizer.encode(piece)]

    def allows(self, text, **guided):
        """Returns whether the masks let a model write the text, and then end."""
        grammar = self.grammar(**guided)
        for token in [*self.encode(text), self.eos]:
            if grammar.forbidden([])[token]:
                return False
            grammar.commit([token])
        return True

    def walk(self, grammar, random, favourites, max_tokens=400):
        """Returns a random text of the grammar, which leans to the `favourites`, or `None` if that gets too long."""
        tokens = []
        wanted = []
        while len(tokens) < max_tokens:
            forbidden = grammar.forbidden([]).tolist()
            if not wanted or forbidden[wanted[0]]:
                possible = [each for each in favourites if not forbidden[each[0]]]
                if possible and random.random() < 0.85:
                    wanted = list(random.choice(possible))
                else:
                    wanted = [
                        random.choice([token for token, is_forbidden in enumerate(forbidden) if not is_forbidden])
                    ]
            token = wanted.pop(0)
            if token == self.eos:
                return self.tokenizer.decode(tokens)
            grammar.commit([token])
            tokens.append(token)
        return None
