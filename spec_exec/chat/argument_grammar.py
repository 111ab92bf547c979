"""The grammar of one call's arguments in each syntax, as the format of a structural tag.

Whatever such a format allows, `argument_readers.py` reads back as arguments that follow the schema.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from spec_exec.chat.call_syntax import ArgumentSyntax, JsonArguments, LiteralArguments, TaggedArguments, fill
from spec_exec.chat.enforcement import pass_over
from spec_exec.chat.schemas import (
    Schema,
    alternatives,
    argument_types,
    constraints,
    properties,
    property_schema,
    required_keys,
    standalone,
)
from spec_exec.errors import ConfigError

Format = dict[str, Any]

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems", "additionalItems", "minItems", "maxItems"}
_KEY_CHARACTERS = "0-9A-Za-z_$@\u00c0-\u167f\u3041-\ud7a3"  # most scripts, at far less cost to a lexer than `\w`
_BARE_KEY = f"^[{_KEY_CHARACTERS}][{_KEY_CHARACTERS}.-]{{0,127}}$"
_TAGGED_KEY = regex.compile(r'[^<>"\s]([^<>"\n]{0,254}[^<>"\s])?')
# The raw strings that a reader, or the grammar's lexer, could take for a value of another type and its end tag.
_WORDS = {
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "integer": "-?[0-9]+",
    "boolean": "([Tt]rue|[Ff]alse)",
    "null": "(null|None)",
}
_LOOKALIKES = {name: rf"^\s*{word}\s*$|^\s*{word}[\x00-\x1f<]" for name, word in _WORDS.items()}
_LOOKALIKES |= {"array": r"^\s*\[", "object": r"^\s*\{"}
_RECURSION_BUDGETS = (3, 2, 1, 0)  # how often a value may lie within one of its own schema; the first that fits
_MAX_VALUES = 2000  # in the format of one call


def arguments_format(schema: Schema | None, syntax: ArgumentSyntax, strict: bool) -> Format:
    """Returns the format of the arguments of a function with the parameters `schema`, without any JSON envelope.

    What cannot be enforced is a `ConfigError` if `strict`, here or when the format is compiled.
    """
    root = schema or {"properties": {}}
    arguments = {"type": "object"} | root
    if _can_be_closed(root):
        arguments["additionalProperties"] = False  # or a model may invent keys
    if isinstance(syntax, JsonArguments):
        if isinstance(arguments["type"], list) and "object" in arguments["type"]:
            arguments["type"] = "object"
        return {"type": "json_schema", "json_schema": standalone(arguments, root), "strict": strict}

    try:
        if isinstance(syntax, TaggedArguments):
            written = _TaggedWriter(syntax, root, strict).arguments(arguments)
        else:
            written = _literal_arguments(arguments, syntax, root, strict)
    except ConfigError:
        raise
    except (
        TypeError,
        ValueError,
        LookupError,
        OverflowError,
        RecursionError,
    ) as error:  # such as a count that is no number
        raise ConfigError(f"tools: a function's parameters are not a valid schema: {error!s:.200}") from None
    if written is None:
        raise ConfigError("tools: no arguments can follow a function's parameters. Correct the schema.")
    return written


def _literal_arguments(arguments: Schema, syntax: LiteralArguments, root: Schema, strict: bool) -> Format | None:
    for budget in _RECURSION_BUDGETS:
        with suppress(_TooLargeError):
            return _LiteralWriter(syntax, root, strict, budget).arguments(arguments)
    raise ConfigError("tools: a function's parameters are too large for a grammar. Simplify the schema.")


def _can_be_closed(schema: Schema) -> bool:
    """Returns whether a schema lists its properties, and says nothing that could call for other keys."""
    if "properties" not in schema or not constraints(schema, "object") <= {"properties", "required"}:
        return False
    return all(key in properties(schema) for key in required_keys(schema))


class _TooLargeError(Exception):
    """A format would have more than `_MAX_VALUES` values."""


class _Member(NamedTuple):
    """The format of one key with its value."""

    format: Format
    is_required: bool


class _Writer:
    """What the syntaxes other than JSON have in common. A format of `None` means that nothing follows the schema."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self._root = root
        self._strict = strict

    def _member(self, key: str | Format, schema: Any) -> Format | None:
        """Returns the format of a key and its value. The key is a text, or the format of any of several."""
        raise NotImplementedError

    def _alternatives(self, schema: Any) -> list[Schema]:
        found = alternatives(schema, self._root)
        if found is None:
            pass_over("a choice among hundreds of schemas", self._strict)
            return self._alternatives(True)
        return found

    def _objects(self, schema: Schema) -> list[Schema]:
        return [each for each in self._alternatives(schema) if each["type"] == "object"]

    def _members(self, schema: Schema, comma: str, is_sorted: bool = False) -> Format | None:
        """Returns the format of an object's members: the listed ones in order, and then any others."""
        if "enum" in schema:
            return _choice([self._members(_exactly(value), comma, is_sorted) for value in schema["enum"]])
        self._pass_over_others(schema, _OBJECT_KEYWORDS)

        required = required_keys(schema)
        keys = list(dict.fromkeys([*properties(schema), *required]))
        members = []
        for key in sorted(keys, key=str.lower) if is_sorted else keys:
            member = self._member(key, property_schema(schema, key))
            if member is not None:
                members.append(_Member(member, is_required=key in required))
            elif key in required:
                return None

        unlisted = self._unlisted_member(schema, keys)
        if unlisted is not None:
            members.append(_Member(_separated(unlisted, comma), is_required=False))
        return _joined(members, comma)

    def _unlisted_member(self, schema: Schema, listed_keys: list[str]) -> Format | None:
        """Returns the format of one member whose key is not among `listed_keys`."""
        by_pattern = properties(schema, "patternProperties")
        bare_keys = [key for key in listed_keys if regex.match(_BARE_KEY, key)]
        listed = [f"^{regex.escape(key)}$" for key in bare_keys]

        def key_format(patterns: list[str]) -> Format:
            others = [pattern for pattern in by_pattern if pattern not in patterns]
            key_schema = {"allOf": [{"pattern": pattern} for pattern in (_BARE_KEY, *patterns)]}
            return self._raw_string(key_schema, excluded_patterns=listed + others)

        members = [self._member(key_format([pattern]), part) for pattern, part in by_pattern.items()]
        members.append(self._member(key_format([]), schema.get("additionalProperties", True)))
        return _choice(members)

    def _pass_over_others(self, schema: Schema, enforced: set[str]) -> None:
        for keyword in sorted(constraints(schema, schema["type"]) - enforced):
            is_neutral = keyword == "uniqueItems" and not schema[keyword]
            if not is_neutral:
                pass_over(f"{keyword} in arguments that are not JSON", self._strict)

    def _json(self, schemas: list[Schema]) -> Format | None:
        """Returns the format of JSON that follows one of the schemas."""
        if not schemas:
            return None
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        return {"type": "json_schema", "json_schema": standalone(schema, self._root), "strict": self._strict}

    def _raw_string(self, schema: Schema, **exclusions: list[str]) -> Format:
        return {"type": "raw_string", "json_schema": schema, "strict": self._strict, **exclusions}


class _TaggedWriter(_Writer):
    """A writer of the format of `TaggedArguments`."""

    def __init__(self, syntax: TaggedArguments, root: Schema, strict: bool) -> None:
        super().__init__(root, strict)
        self._syntax = syntax

    def arguments(self, schema: Schema) -> Format | None:
        return _choice([self._members(each, comma="") for each in self._objects(schema)])

    def _member(self, key: str | Format, schema: Any) -> Format | None:
        syntax = self._syntax
        if isinstance(key, str) and not _TAGGED_KEY.fullmatch(key):
            pass_over(f"the key {json.dumps(key)}, which no tag can hold,", self._strict)
            return None

        schemas = self._alternatives(schema)
        by_label: dict[str, list[Schema]] = {}
        for each in schemas:
            by_label.setdefault(syntax.type_labels.get(each["type"], ""), []).append(each)
        lookalikes = [] if syntax.type_labels else self._lookalikes(key, schemas)

        values = []
        before_key, _, after_key = syntax.start_tag.partition("$key")
        for label, labelled in by_label.items():
            contents: list[Format | None] = [self._json([each for each in labelled if each["type"] != "string"])]
            for each in labelled:
                if each["type"] == "string":
                    # A listed string is read as a string, whatever it looks like.
                    excluded = [] if "enum" in each else lookalikes
                    contents.append(self._raw_string(each, excludes=[syntax.end_tag], excluded_patterns=excluded))
            begin = fill(after_key, type=label) + syntax.padding
            values.append(_tag(begin, _choice(contents), syntax.padding + syntax.end_tag + syntax.after))

        value = _choice(values)
        return value and _sequence(_text(before_key), _text(key) if isinstance(key, str) else key, value)

    def _lookalikes(self, key: str | Format, schemas: list[Schema]) -> list[str]:
        """Returns the patterns of the strings that would be read as values which `schemas` may not allow."""
        read_types = {each["type"] for each in schemas}
        if isinstance(key, str):
            read_types |= argument_types(self._root, key)
        # Where any string and any value of a type are allowed, it does not matter which of them a text is read as.
        free_types = {each["type"] for each in schemas if not constraints(each, each["type"])}
        if "string" not in free_types:
            free_types.clear()
        if "number" in free_types:
            free_types.add("integer")
        return [pattern for name, pattern in _LOOKALIKES.items() if name in read_types - free_types]


class _LiteralWriter(_Writer):
    """A writer of the format of `LiteralArguments`. A format cannot refer to itself, so recursion is unrolled."""

    def __init__(self, syntax: LiteralArguments, root: Schema, strict: bool, recursion_budget: int) -> None:
        super().__init__(root, strict)
        self._syntax = syntax
        self._recursion_budget = recursion_budget
        self._enclosing: list[str] = []  # the schemas of the values that are open, as JSON text
        self._num_values = 0

    def arguments(self, schema: Schema) -> Format | None:
        return _choice([self._object(each) for each in self._objects(schema)])

    def _object(self, schema: Schema) -> Format | None:
        syntax = self._syntax
        members = self._members(schema, syntax.comma, is_sorted=bool(syntax.raw_quote))
        return members and _sequence(_text(syntax.brackets[0]), members, _text(syntax.brackets[1]))

    def _member(self, key: str | Format, schema: Any) -> Format | None:
        syntax = self._syntax
        value = self._raw_value(schema) if syntax.raw_quote else self._python_value(schema)
        if isinstance(key, str):
            quoted = syntax.raw_quote + key + syntax.raw_quote if syntax.raw_quote else json.dumps(key)
            key = _text(key if regex.match(_BARE_KEY, key) else quoted)
        return value and _sequence(key, _text(syntax.assignment), value)

    def _python_value(self, schema: Any) -> Format | None:
        """Returns the format of a value as JSON, or else as Python's `True`, `False` or `None`."""
        schemas = self._alternatives(schema)
        words = []
        for each in schemas:
            if constraints(each, each["type"]) <= {"enum"} and each["type"] in ("boolean", "null"):
                words += each.get("enum", [True, False] if each["type"] == "boolean" else [None])
        return _choice([self._json(schemas), *(_text(repr(word)) for word in words)])

    def _raw_value(self, schema: Any) -> Format | None:
        """Returns the format of a value whose strings stand between raw quotes, at any depth."""
        self._num_values += 1
        if self._num_values > _MAX_VALUES:
            raise _TooLargeError
        schemas = self._alternatives(schema)
        quote = self._syntax.raw_quote
        values = [self._json([each for each in schemas if each["type"] not in ("string", "array", "object")])]
        values += [_tag(quote, self._raw_string(each), quote) for each in schemas if each["type"] == "string"]

        self._enclosing.append(json.dumps(schemas, sort_keys=True))
        if len(self._enclosing) - len(set(self._enclosing)) <= self._recursion_budget:
            values += [self._array(each) for each in schemas if each["type"] == "array"]
            values += [self._object(each) for each in schemas if each["type"] == "object"]
        self._enclosing.pop()
        return _choice(values)

    def _array(self, schema: Schema) -> Format | None:
        if "enum" in schema:
            return _choice([self._array(_exactly(value)) for value in schema["enum"]])
        self._pass_over_others(schema, _ARRAY_KEYWORDS)
        prefix = schema.get("prefixItems", [])
        rest = schema.get("items", True)
        if isinstance(rest, list):  # as drafts before 2020 spell it
            prefix = rest
            rest = schema.get("additionalItems", True)
        fewest = int(schema.get("minItems", 0))
        most = int(schema.get("maxItems", -1))
        if most != -1 and most < fewest:
            return None

        # From the last item to the first, `tail` is the format of the items from this one on.
        comma = self._syntax.comma
        count = len(prefix) if most == -1 else min(len(prefix), most)
        item = self._raw_value(rest) if count != most else None
        tail = item and _separated(item, comma, fewest - count, -1 if most == -1 else most - count)
        for index in reversed(range(count)):
            item = self._raw_value(prefix[index])
            further = _or_nothing(tail and _sequence(_text(comma), tail), is_allowed=index + 1 >= fewest)
            tail = item and further and _sequence(item, further)
        items = _or_nothing(tail, is_allowed=fewest == 0)
        return items and _sequence(_text("["), items, _text("]"))


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns the schema of just this array or object, in terms of its items or members."""
    if isinstance(value, list):
        prefix = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": prefix, "minItems": len(value), "maxItems": len(value)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}


def _joined(members: list[_Member], comma: str) -> Format:
    """Returns the format of the members in order, with a comma between each two that are present."""
    first_required = next((index for index, member in enumerate(members) if member.is_required), None)
    if first_required is not None:
        before = [_optional(_sequence(member.format, _text(comma))) for member in members[:first_required]]
        return _sequence(*before, members[first_required].format, _following(members[first_required + 1 :], comma))
    if not comma or not members:
        return _following(members, comma)
    return _optional(_at_least_one(members, comma))


def _following(members: list[_Member], comma: str) -> Format:
    """Returns the format of members that follow another, and so each begin with a comma."""
    elements = []
    for member in members:
        element = _sequence(_text(comma), member.format)
        elements.append(element if member.is_required else _optional(element))
    return _sequence(*elements)


def _at_least_one(members: list[_Member], comma: str) -> Format:
    """Returns the format of some of the optional members. Halving them keeps its size at n log n."""
    if len(members) == 1:
        return members[0].format
    front = members[: len(members) // 2]
    back = members[len(members) // 2 :]
    from_front = _sequence(_at_least_one(front, comma), _following(back, comma))
    return {"type": "or", "elements": [from_front, _at_least_one(back, comma)]}


def _separated(item: Format, comma: str, fewest: int = 1, most: int = -1) -> Format:
    """Returns the format of at least one item, with commas between. A `most` of -1 sets no limit."""
    if fewest <= 1 and most == -1:
        return {"type": "tags_with_separator", "tags": [_tag("", item, "")], "separator": comma, "at_least_one": True}
    bounds = {"min": max(fewest - 1, 0), "max": -1 if most == -1 else most - 1}
    return _sequence(item, {"type": "repeat", "content": _sequence(_text(comma), item), **bounds})


def _or_nothing(content: Format | None, is_allowed: bool) -> Format | None:
    """Returns a format that also allows the empty text, if that `is_allowed`."""
    if not is_allowed:
        return content
    return _optional(content) if content else _sequence()


def _choice(elements: list[Format | None]) -> Format | None:
    possible = [element for element in elements if element is not None]
    if len(possible) > 1:
        return {"type": "or", "elements": possible}
    return possible[0] if possible else None


def _tag(begin: str, content: Format | None, end: str) -> Format | None:
    return content and {"type": "tag", "begin": begin, "content": content, "end": end}


def _text(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}
