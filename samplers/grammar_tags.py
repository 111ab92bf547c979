"""Writes the format of a structural tag as an llguidance grammar.

llguidance's lexer takes the longest match and never goes back. If `"\\n"` and `"\\n</calls>"` were two terminals, the
text `"\\n<call>"` could not begin with the first, and free text would swallow whatever follows it. So a format is
written from its end to its beginning, and each stretch of text up to the next JSON value, grammar or trigger, or the
end of a tag's marker, becomes one terminal.
"""

import json
import re
from collections.abc import Iterable
from typing import assert_never

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from spec_exec.chat.argument_grammar import arguments_format
from spec_exec.chat.call_formats import QWEN_XML
from spec_exec.samplers import grammar_formats as formats
from spec_exec.samplers.grammar_formats import Format, read_structural_tag
from spec_exec.samplers.grammar_limits import check_written_size
from spec_exec.samplers.grammar_schemas import enforceable_schema
from spec_exec.samplers.grammar_strings import (
    ANY_TEXT,
    any_spelling,
    literal,
    string_conditions,
    text_without,
)
from spec_exec.samplers.grammar_vocabulary import MARK, MarkedVocabulary

# The ways to go on from one place in a format. Each is a terminal (the value) and then some rules (the key), of which
# either may be empty.
_Paths = dict[str, str]
_END: _Paths = {"": ""}
_TERMINAL_NAME = re.compile(r"TEXT_\d+")
# Terminals share their parts, but llguidance's work grows with their size when written out, which can be exponential.
_MAX_JOINED_SIZE = 2000


def tag_grammar(whole: Format, vocabulary: MarkedVocabulary, strict: bool) -> str:
    """Returns the source of the grammar of a format, for a matcher over `vocabulary`."""
    return _Writer(vocabulary, strict).source(whole)


class _Writer:
    """The rules and terminals of one grammar, while it is written."""

    def __init__(self, vocabulary: MarkedVocabulary, strict: bool) -> None:
        self._vocabulary = vocabulary
        self._strict = strict
        self._rules: dict[str, str] = {}  # names by definition, so that equal parts are shared
        self._terminals: dict[str, str] = {}
        self._grammars: dict[str, str] = {}
        self._sizes: dict[str, int] = {}  # by terminal, how many others it holds once all are written out
        self._openings: dict[str, list[str]] = {}  # by terminal, the fixed texts with which it may begin
        self._num_characters = 0  # of the rules and terminals so far

    def source(self, whole: Format) -> str:
        start = self._rule_of(self._paths(whole, _END, ends=[]))
        # Forcing would tokenize fixed text for the model, which the marked vocabulary cannot do as the tokenizer does.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        for names in (self._rules, self._terminals):
            lines += [f"{name}: {definition}" for definition, name in names.items()]
        inner = [{"name": name, "lark_grammar": lark} for lark, name in self._grammars.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *inner]}, ensure_ascii=False)

    # Each of these returns the paths through a format and on along `after`. `ends` are those of the enclosing tag.

    def _paths(self, part: Format, after: _Paths, ends: list[str]) -> _Paths:
        match part:
            case formats.ConstString():
                return self._text(part.value, after)
            case formats.AnyText():
                return self._prefixed(text_without(part.excludes + ends + self._openings_of(after.values())), after)
            case formats.RawString():
                conditions = string_conditions(part.json_schema, part.excluded_patterns, self._is_strict(part))
                return self._prefixed(" & ".join([text_without(part.excludes + ends), *conditions]), after)
            case formats.Regex():
                return self._prefixed(f"/(?:{regex_to_lark(part.pattern, '')})/", after)
            case formats.JsonSchema():
                return self._value(part, after, ends)
            case formats.Ebnf():
                name = self._grammars.setdefault(any_to_lark(part.grammar), f"inner_{len(self._grammars)}")
                return self._then({self._rule(f"@{name}"): ""}, after)
            case formats.Concatenation():
                for element in reversed(part.elements):
                    after = self._paths(element, after, ends)
                return after
            case formats.Choice():
                return self._union(*(self._paths(element, after, ends) for element in part.elements))
            case formats.Repetition(type="optional"):
                return self._union(self._paths(part.content, after, ends), after)
            case formats.Repetition():
                once = self._paths(part.content, _END, ends)
                return self._then(once, self._star(once, after)) if part.type == "plus" else self._star(once, after)
            case formats.CountedRepetition():
                return self._counted(part, after, ends)
            case formats.Tag():
                return self._text(part.begin, self._content_and_end(part, after, ends))
            case formats.TriggeredTags():
                return self._triggered(part, after, ends)
            case formats.TagsWithSeparator():
                return self._separated(part, after, ends)
            case _:
                assert_never(part)

    def _text(self, text: str, after: _Paths, start: int = 0) -> _Paths:
        """Returns the paths through `text[start:]`. At an EOS token within it, the output ends."""
        spelling, is_last = self._vocabulary.spell(text, start)
        after = _END if is_last else after
        if not spelling:
            return after
        if len(after) > 1 and "" in after.values():
            after = self._apart(after)  # or the longer terminals would run past the place where a value can begin
        paths = self._prefixed(literal(spelling), after)
        opening = spelling.replace(MARK, "")
        for rules, terminal in paths.items():
            # Whitespace alone is too common to end free text, so it counts only with what follows it.
            further = self._openings_of([after[rules]]) if opening.isspace() else []
            self._openings[terminal] = [opening + each for each in further] or [opening]
        return paths

    def _value(self, part: formats.JsonSchema, after: _Paths, ends: list[str]) -> _Paths:
        strict = self._is_strict(part)
        if part.type == "json_schema" and part.style == "json":
            return self._then({self._rule(f"%json {enforceable_schema(part.json_schema, strict)}"): ""}, after)
        schema = part.json_schema
        if isinstance(schema, bool) or not schema:
            schema = {"type": "object", "allOf": [schema]}
        arguments = arguments_format(schema, QWEN_XML.arguments, strict)
        return self._paths(read_structural_tag({"format": arguments}), after, ends)

    def _content_and_end(self, tag: formats.Tag, after: _Paths, ends: list[str]) -> _Paths:
        own_ends = [end for end in tag.end if end]
        if own_ends == tag.end:
            after = self._apart(after)
        closing = self._union(*(self._text(end, after) for end in tag.end))
        content = self._paths(tag.content, closing, own_ends or ends)
        return self._apart(content) if tag.begin else content

    def _counted(self, part: formats.CountedRepetition, after: _Paths, ends: list[str]) -> _Paths:
        if part.max == 0:
            return after
        once = self._paths(part.content, _END, ends)
        if once.keys() == {""}:
            most = "" if part.max == -1 else part.max
            return self._prefixed(f"{once['']}{{{part.min},{most}}}", after) if once[""] else after

        further = after
        if part.max != 1:
            most = "" if part.max == -1 else part.max - 1
            further = self._then({self._rule(f"{self._rule_of(once)}{{{max(part.min - 1, 0)},{most}}}"): ""}, after)
        paths = self._then(once, further)
        return paths if part.min else self._union(paths, after)

    def _triggered(self, part: formats.TriggeredTags, after: _Paths, ends: list[str]) -> _Paths:
        contents = [(tag.begin, self._content_and_end(tag, _END, ends)) for tag in part.tags]
        free_text = text_without(part.triggers + part.excludes + ends)

        text_and_tag: _Paths = {}
        for trigger in part.triggers:
            rests = [self._text(begin, rest, len(trigger)) for begin, rest in contents if begin.startswith(trigger)]
            if rests:
                # The text ends with the trigger, and is free text but for its last character.
                lead = f"({ANY_TEXT} {any_spelling([trigger])}) & (({free_text}) /(?s:.)/)"
                rule = self._rule_of(self._union(*rests))
                text_and_tag = self._union(text_and_tag, self._prefixed(lead, {rule: ""}))

        last_text = self._prefixed(free_text, after)
        if part.at_least_one:
            first_tag = self._union(*(self._text(begin, rest) for begin, rest in contents))
            return self._then(first_tag, after if part.stop_after_first else self._star(text_and_tag, last_text))
        if part.stop_after_first:
            return self._union(self._then(text_and_tag, after), last_text)
        return self._star(text_and_tag, last_text)

    def _separated(self, part: formats.TagsWithSeparator, after: _Paths, ends: list[str]) -> _Paths:
        tag = self._union(*(self._paths(each, _END, ends) for each in part.tags))
        further = after if part.stop_after_first else self._star(self._text(part.separator, tag), after)
        paths = self._then(tag, further)
        return paths if part.at_least_one else self._union(paths, after)

    def _is_strict(self, part: formats.JsonSchema | formats.RawString) -> bool:
        return self._strict if part.strict is None else part.strict

    # Operations on paths.

    def _prefixed(self, expression: str, paths: _Paths) -> _Paths:
        """Returns the paths with a regular expression before each, as a part of its terminal."""
        if sum(self._sizes.get(terminal, 0) for terminal in paths.values()) > _MAX_JOINED_SIZE:
            paths = self._apart(paths)
        prefix = self._terminal(expression)
        return {rules: self._terminal(f"{prefix} {own}") if own else prefix for rules, own in paths.items()}

    def _apart(self, paths: _Paths) -> _Paths:
        """Returns the paths as one rule, so that the text before them ends its terminal."""
        return {self._rule_of(paths): ""}

    def _then(self, first: _Paths, second: _Paths) -> _Paths:
        """Returns the paths along `first` and on along `second`."""
        through_rules = {rules: terminal for rules, terminal in first.items() if rules}
        if through_rules and second != _END:
            rule = self._rule_of(second)
            through_rules = {f"{rules} {rule}": terminal for rules, terminal in through_rules.items()}
        if "" not in first:
            return through_rules
        return self._union(through_rules, self._prefixed(first[""], second) if first[""] else second)

    def _star(self, once: _Paths, after: _Paths) -> _Paths:
        """Returns the paths along `once` for any number of times, and on along `after`."""
        through_rules = {rules: terminal for rules, terminal in once.items() if rules}
        if once.get(""):  # the rounds that are only text join the terminal that follows them
            through_rules = self._prefixed(f"{once['']}*", through_rules)
            after = self._prefixed(f"{once['']}*", after)
        if not through_rules:
            return after
        loop = self._rule(f"{self._rule_of(through_rules)}* {self._rule_of(after)}")
        return self._union(self._then(through_rules, {loop: ""}), after)

    def _union(self, *choices: _Paths) -> _Paths:
        grouped: dict[str, dict[str, None]] = {}
        for paths in choices:
            for rules, terminal in paths.items():
                grouped.setdefault(rules, {})[terminal] = None

        union = {}
        for rules, terminals in grouped.items():
            expression = " | ".join(filter(None, terminals))
            if len(terminals) > 1:
                expression = self._terminal(f"({expression})?" if "" in terminals else expression)
                self._openings[expression] = self._openings_of(terminals)
            union[rules] = expression
        return union

    def _openings_of(self, terminals: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(text for terminal in terminals for text in self._openings.get(terminal, ())))

    def _rule_of(self, paths: _Paths) -> str:
        return self._rule(" | ".join(f"{terminal} {rules}".strip() or '""' for rules, terminal in paths.items()))

    def _rule(self, definition: str) -> str:
        return self._name(definition, self._rules, "rule")

    def _terminal(self, definition: str) -> str:
        name = self._name(definition, self._terminals, "TEXT")
        self._sizes[name] = 1 + sum(self._sizes.get(part, 0) for part in _TERMINAL_NAME.findall(definition))
        return name

    def _name(self, definition: str, names: dict[str, str], prefix: str) -> str:
        """Returns a definition's name among `names`, to which it is added if it is new."""
        if definition not in names:
            names[definition] = f"{prefix}_{len(names)}"
            self._num_characters += len(definition)
            check_written_size(self._num_characters)
        return names[definition]
