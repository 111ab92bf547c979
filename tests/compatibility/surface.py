"""Describes the public surface of the installed spec_exec as data, and compares two such descriptions.

A surface has sections, a section has entries, and an entry has facts. `releases/` holds the surface of each release,
and the tests require today's to be a compatible superset of every one. A record is never edited to let a test pass.

To record the next release, raise `spec_exec.__version__`, and run this from the root of the released checkout:

    PYTHONPATH=tests/support .venv/bin/python tests/compatibility/surface.py

It writes `releases/<version>.json` beside this file. Commit that, and keep the older records.

Everything is reached as a user or a plug-in reaches it, so that internal files and classes can be moved and renamed.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import io
import json
import logging
import sys
import tempfile
import typing
from importlib import metadata
from pathlib import Path
from unittest import mock

import pydantic
import torch
import typer
from prometheus_client.parser import text_string_to_metric_families

import spec_exec
from spec_exec import LLM, DecodingBaseConfig, LlmArgs, MTPDecodingConfig, PyExecutor, SamplingParams, llmapi, modes

import serving
import tiny_models
from tiny_models import DATA, TARGET

RELEASES = Path(__file__).parent / "releases"

PUBLIC_MODULES = ("llmapi", "modes", "samplers", "executor", "kernels")
IMPLEMENTED_BY_USERS = ("Mode", "Drafter", "HostDrafter", "SampledRequest")
MADE_ONLY_BY_THE_LIBRARY = ("RequestOutput", "Kernels")  # so their constructors are not public
PROTOCOLS = ("__call__", "__contains__", "__iter__", "__aiter__", "__await__", "__enter__", "__exit__", "__len__")


# Python objects


def spell(value):
    """Returns a default as text that holds no address, and no name of a class that may be renamed."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if value is None or isinstance(value, int | float | str | tuple | list | dict | slice | torch.dtype):
        return repr(value)
    return "<object>"


def parameters(function, *, skip_self):
    """Returns the parameters as they would be written in a `def`, without annotations."""
    written = []
    for parameter in list(inspect.signature(function).parameters.values())[1 if skip_self else 0 :]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            written.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            written.append("**kwargs")
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and not {"*", "*args"} & set(written):
                written.append("*")
            default = "" if parameter.default is parameter.empty else f"={spell(parameter.default)}"
            name = f"{parameter.name}/" if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name
            written.append(name + default)
    return written


def is_ours(cls):
    return cls.__module__.startswith("spec_exec.")


def member(cls, name):
    """Describes one member. Fields, properties and instance attributes are all read alike, so all are attributes."""
    stored = inspect.getattr_static(cls, name, None)
    if isinstance(stored, classmethod | staticmethod):
        return {"parameters": parameters(getattr(cls, name), skip_self=False), "callable_on_class": True}
    if isinstance(stored, type) or not callable(stored):
        return {}
    facts = {"parameters": parameters(stored, skip_self=True)}
    if inspect.iscoroutinefunction(stored) or inspect.isasyncgenfunction(stored):
        facts["async"] = True
    return facts


def members(path, cls):
    """Describes the public members that `cls` has from spec_exec's own classes."""
    entries = {}
    for owner in filter(is_ours, cls.__mro__):
        for name in [*vars(owner), *inspect.get_annotations(owner)]:
            if (name.startswith("_") and name not in PROTOCOLS) or name == "model_config":
                continue
            entries[f"{path}.{name}"] = member(cls, name)
            if isinstance(vars(owner).get(name), type) and vars(owner)[name].__qualname__.endswith(f".{name}"):
                entries |= public_class(f"{path}.{name}", getattr(cls, name))
    return entries


def choices(annotation):
    """Returns the values of every `Literal` and enum within an annotation."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [each.value for each in annotation]
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def option_fields(path, cls):
    """Describes a pydantic class's fields, which are both keyword arguments and YAML keys."""
    entries = {}
    for name, field in cls.model_fields.items():
        facts = {} if field.is_required() else {"default": spell(field.get_default(call_default_factory=True))}
        if choices(field.annotation):
            facts["choices"] = choices(field.annotation)
        entries[f"{path}.{name}"] = facts
    return entries


def abstract_members(cls):
    """Returns what a user's class has to define."""
    if typing.Protocol in cls.__bases__:
        return sorted(name.lstrip(".") for name in members("", cls))
    return sorted(cls.__abstractmethods__)


def public_class(path, cls):
    name = path.rpartition(".")[2]
    facts = {}
    entries = {path: facts} | members(path, cls)
    bases = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if base.__module__ == "builtins" or base.__name__ in llmapi.__all__ or base.__name__ in modes.__all__
    ]
    if bases:
        facts["bases"] = bases
    if name in IMPLEMENTED_BY_USERS:
        facts["required"] = abstract_members(cls)
    elif issubclass(cls, enum.Enum):
        entries |= {f"{path}.{key}": {"value": each.value} for key, each in cls.__members__.items()}
    elif issubclass(cls, pydantic.BaseModel):
        facts["required"] = [key for key, field in cls.model_fields.items() if field.is_required()]
        entries |= option_fields(path, cls)
    elif not issubclass(cls, BaseException) and name not in MADE_ONLY_BY_THE_LIBRARY:
        facts["parameters"] = parameters(cls, skip_self=False)
    if issubclass(cls, tuple):
        facts["unpacks_as"] = list(cls._fields)
    return entries


def python_names():
    entries = {f"spec_exec.{name}": {} for name in spec_exec.__all__ if hasattr(spec_exec, name)}
    for module in (importlib.import_module(f"spec_exec.{name}") for name in PUBLIC_MODULES):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            value = getattr(module, name)
            if isinstance(value, type):
                entries |= public_class(path, value)
            elif inspect.isfunction(value):
                entries[path] = {"parameters": parameters(value, skip_self=False)}
            else:
                entries[path] = {}
    return entries


# Objects that only a running model hands out


@contextlib.contextmanager
def installed_modes(folder, **targets):
    """Installs modes as pip would, by writing a distribution's metadata to `folder` and putting that on the path."""
    info = Path(folder, "third_party-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
    lines = [f"{name} = {target}\n" for name, target in targets.items()]
    (info / "entry_points.txt").write_text("".join(["[spec_exec.modes]\n", *lines]))
    with mock.patch.object(sys, "path", [*sys.path, str(folder)]):
        yield


class Spy(modes.Mode):
    """A mode that keeps what it is handed."""

    config_class = DecodingBaseConfig
    handed: typing.ClassVar = {}

    def __init__(self, config, setup):
        self.needs = modes.ModeNeeds(max_draft_len=1, max_total_draft_tokens=1, taps=(1,))
        self.handed.update(setup=setup)

    def load_drafter(self, target, sampler):
        self.handed.update(target=target, sampler=sampler)
        return SpyDrafter()


class SpyDrafter(modes.Drafter):
    def ingest(self, batch):
        Spy.handed.update(batch=batch)

    def propose(self, batch, ingested):
        return modes.Drafts(batch.anchor_tokens()[:, None], batch.draft_lens)


def attributes(path, instance):
    """Lists what can be read from an object, whether it is stored or is a property."""
    properties = [name for name, member in vars(type(instance)).items() if isinstance(member, property)]
    names = [*getattr(instance, "__dict__", ()), *properties]
    return {f"{path}.{name}": {} for name in names if not name.startswith("_")}


def interface(path, instance):
    """Describes an object by the most basic of its classes, since what a subclass adds differs by model or machine."""
    cls = [each for each in type(instance).__mro__ if is_ours(each)][-1]
    entries = members(path, cls)
    return attributes(path, instance) | entries if type(instance) is cls else entries


def handed_objects():
    with (
        tempfile.TemporaryDirectory() as folder,
        installed_modes(folder, Spy=f"{__name__}:Spy"),
        LLM(TARGET, speculative_config={"decoding_type": "Spy", "adaptive": False}) as llm,
    ):
        output = llm.generate([5, 6], SamplingParams(max_tokens=3), use_tqdm=False)
        setup, target, sampler, batch = (Spy.handed.pop(name) for name in ("setup", "target", "sampler", "batch"))
        entries = attributes("llm", llm) | attributes("request_output", output) | attributes("sampler", sampler)
        entries |= attributes("setup.checkpoint", setup.checkpoint)
        entries |= attributes("weights", modes.Weights(setup.checkpoint))
        interfaces = {
            "setup.spec": setup.spec,
            "setup.kernels": setup.kernels,
            "setup.group": setup.group,
            "target": target,
            "target.lend_embedding()": target.lend_embedding(),
            "target.lend_head(int8)": target.lend_head(False),
            "batch.rows": batch.rows,
            "batch.sequences": batch.sequences,
            "batch.sequences.state": batch.sequences.state,
        }
        for path, instance in interfaces.items():
            entries |= interface(path, instance)
    with PyExecutor(LlmArgs(model=TARGET)) as executor:  # its other attributes are documented as internal
        documented = ("args", "tokenizer", "kernels_name", "vocab_size")
        return entries | {f"py_executor.{name}": {} for name in documented if hasattr(executor, name)}


# Entry points, flags and YAML


def entry_points():
    """An entry point may lead anywhere, as long as it loads."""
    own = metadata.distribution("spec-exec").entry_points
    return {f"{entry.group}: {entry.name}": {} for entry in own if callable(entry.load())}


def console_script():
    return metadata.distribution("spec-exec").entry_points.select(group="console_scripts")["spec-exec"]


def flags():
    module = importlib.import_module(console_script().module)
    root = typer.main.get_command(next(each for each in vars(module).values() if isinstance(each, typer.Typer)))
    entries = {}
    for path, command in ({"spec-exec": root} | {f"spec-exec {k}": v for k, v in root.commands.items()}).items():
        required = []
        entries[path] = {"required": required}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for option in command.params:
            facts = {"default": spell(option.default)}
            facts |= {key: True for key in ("is_flag", "multiple") if getattr(option, key, False)}
            if option in arguments:
                spellings = [f"<argument {arguments.index(option) + 1}>"]
            else:  # the commands take dashes and underscores alike
                spellings = [name.replace("_", "-") for name in (*option.opts, *option.secondary_opts)]
            entries |= {f"{path} {spelling}": facts for spelling in spellings}
            if option.required:
                required.append(spellings[0])
    return entries | option_fields("server default", serving.ServerArgs)


def yaml_keys(prefix, cls):
    entries = option_fields(prefix, cls)
    entries |= {f"{prefix}.{key}": {"alias_of": field} for key, field in cls.aliases.items()}
    entries |= {f"{prefix}.{key}": {} for key in sorted(cls.tuning_keys)}  # accepted with a notice
    for key, rule in cls.unsupported.items():  # accepted only at a value that changes nothing
        entries.setdefault(f"{prefix}.{key}", {"accepts": [spell(value) for value in rule.neutral]})
    for name, field in cls.model_fields.items():
        for part in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(part, type) and issubclass(part, pydantic.BaseModel) and part is not DecodingBaseConfig:
                entries |= yaml_keys(f"{prefix}.{name}", part)
    return entries


def yaml():
    entries = yaml_keys("", LlmArgs) | yaml_keys("speculative_config[AUTO]", llmapi.AutoDecodingConfig)
    for entry in metadata.distribution("spec-exec").entry_points.select(group="spec_exec.modes"):
        entries |= yaml_keys(f"speculative_config[{entry.name}]", entry.load().config_class)

    # Two older keys are in no table, so they are tried.
    if LlmArgs(model="m", kv_cache_free_gpu_memory_fraction=0.5).kv_cache_config.free_gpu_memory_fraction == 0.5:
        entries["kv_cache_free_gpu_memory_fraction"] = {"alias_of": "kv_cache_config.free_gpu_memory_fraction"}
    if MTPDecodingConfig(num_nextn_predict_layers=3).max_draft_len == 3:
        entries["speculative_config[MTP].num_nextn_predict_layers"] = {"alias_of": "max_draft_len"}
    return {key.lstrip("."): facts for key, facts in entries.items()}


# JSON

KEYED_BY_DATA = ("draftless_steps", "numDraftlessRequests", "errors", "changes", "better", "top_logprobs[]")


def json_keys(path, value):
    """Returns an entry for every key at any depth, but none for keys that are data, such as tokens or reasons."""
    entries = {}
    if isinstance(value, list):
        for item in value:
            entries |= json_keys(f"{path}[]", item)
    elif isinstance(value, dict) and not (path.endswith(KEYED_BY_DATA) and "token" not in value):
        for key, item in value.items():
            if key.isdigit():
                entries |= json_keys(f"{path}.<token id>", item)
            else:
                is_constant = key in ("object", "format_version") or (key == "version" and isinstance(item, int))
                entries[f"{path}.{key}"] = {"value": item} if is_constant else {}
                entries |= json_keys(f"{path}.{key}", item)
    return entries


def request_fields(path, schema, definitions, entries):
    """Adds the fields of an OpenAPI schema to `entries`, by their place in the body rather than by their class."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | {k: v for k, v in schema.items() if k != "$ref"}
    facts = entries.setdefault(path, {})
    if "default" in schema:
        facts["default"] = spell(schema["default"])
    if "type" in schema:
        facts["accepts"] = sorted({*facts.get("accepts", ()), schema["type"]})
    if "enum" in schema or "const" in schema:
        facts["choices"] = [*facts.get("choices", ()), *schema.get("enum", [schema.get("const")])]
    elif schema.get("type") == "boolean":
        facts["choices"] = [*facts.get("choices", ()), False, True]
    if "properties" in schema:
        # A union's first object is its oldest form. One that is added after it asks nothing of old requests.
        facts.setdefault("required", sorted(schema.get("required", ())))
    for name, field in schema.get("properties", {}).items():
        request_fields(f"{path}.{name}", field, definitions, entries)
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        request_fields(path, alternative, definitions, entries)
    if schema.get("items"):
        request_fields(f"{path}[]", schema["items"], definitions, entries)


def generation_replies(server):
    """Sends requests that between them bring out every field of a reply."""
    common = {"max_tokens": 6, "ignore_eos": True, "temperature": 0, "prompt_logprobs": 1}
    function = {"name": "f", "strict": True, "parameters": {"type": "object", "additionalProperties": False}}
    call = {"tools": [{"type": "function", "function": function}], "tool_choice": "required", "max_tokens": 200}
    # A random model would pad the call with as much whitespace as the grammar allows.
    tokenizer = tiny_models.byte_tokenizer()
    call["logit_bias"] = {tokenizer.encode(space)[0]: -100 for space in " \t\r\n"}
    requests = [
        (server.complete, common | {"logprobs": 1}),
        (server.complete, common | {"detokenize": False, "max_draft_len": 0}),
        (server.chat, common | {"logprobs": True, "top_logprobs": 1}),
        (server.chat, common | {"chat_template_kwargs": {"opening": "<think>"}}),
        (server.chat, call | {"temperature": 0, "parallel_tool_calls": False}),
    ]
    entries = {}
    for send, fields in requests:
        whole = send("the tea", **fields).raise_for_status()
        entries |= json_keys(f"POST {whole.url.path} reply", whole.json())
        for chunk in serving.chunks(send("the tea", **fields, stream=True, stream_options={})):
            entries |= json_keys(f"POST {whole.url.path} chunk", chunk)
    return entries | json_keys("error reply", server.complete("the tea", max_tokens=-1).json())


def prometheus_metrics(text):
    entries = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # the client library adds these
                entries[f"metric {sample.name}"] = {"type": family.type, "labels": sorted(sample.labels)}
    return entries


def http():
    """Describes the routes, the Prometheus metrics, and the iteration statistics, which `/metrics` returns."""
    options = {
        "enable_iter_perf_stats": True,
        "enable_iter_req_stats": True,
        "return_perf_metrics": True,
        "perf_metrics_max_requests": 20,
        "reasoning_parser": "auto",
    }
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.with_chat_template(tiny_models.write_model(Path(folder)))
        with serving.serving(model, speculative_config=tiny_models.self_drafting(2, model), **options) as server:
            api = server.http.get("/openapi.json").json()
            entries = generation_replies(server)
            for route, methods in api["paths"].items():
                for method, operation in methods.items():
                    path = f"{method.upper()} {route}"
                    entries[path] = {}
                    if "requestBody" in operation:
                        schema = operation["requestBody"]["content"]["application/json"]["schema"]
                        request_fields(f"{path} body", schema, api["components"]["schemas"], entries)
            for route in "/v1/models", "/version", "/metrics", "/perf_metrics":
                entries |= json_keys(f"GET {route} reply", server.http.get(route).json())
            return entries | prometheus_metrics(server.http.get("/prometheus/metrics").text)


def run_command(*arguments):
    """Runs `spec-exec` in this process, and returns its output."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["spec-exec", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        console_script().load()()
    logging.getLogger("spec_exec").setLevel(logging.NOTSET)
    return output.getvalue()


def inspect_report():
    commands = {
        "no drafter": [TARGET],
        "DSpark": [TARGET, "--draft", DATA / "dspark-deepspec"],
        "DFlash": [TARGET, "--draft", DATA / "dflash-speculators"],
        "Eagle3": [TARGET, "--draft", DATA / "eagle3-original"],
        "PARD": [TARGET, "--draft", DATA / "pard"],
        "MTP": [DATA / "mtp-deepseek-v3"],
        "--probe": [TARGET, "--draft", TARGET, "--probe", "--raw", "--prompt", "this is about", "--max-tokens", 6],
        "refused": [TARGET, "--raw"],
    }
    entries = {}
    for name, arguments in commands.items():
        entries |= json_keys(f"inspect[{name}]", json.loads(run_command("inspect", *arguments, "--json")))
    return entries


def bench_report():
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "options.yaml")
        config.write_text("backend_kernels: reference")  # with the C++ kernels, it takes seconds to measure bandwidth
        report = Path(folder, "report.json")
        load = "--input-len", 4, "--output-len", 4, "--num-prompts", 1
        run_command("bench", TARGET, "--draft", TARGET, "--config", config, *load, "--json", report)
        return json_keys("bench", json.loads(report.read_text()))


NOT_IN_THE_GPU_REPORT = """SPEC_EXEC_TEST_DEVICE skip_tokenizer_init enable_iter_perf_stats disable_overlap_scheduler
    max_batch_size max_seq_len speculative_model adaptive numGenRequests numScheduledTokens"""


def gpu_check_report():
    """Even a rehearsal takes too long, so this reads the keys that the check's source writes, without their nesting."""
    entries = {}
    for path in sorted((DATA.parents[1] / "benchmarks").glob("gpu_*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Dict):
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant):
                        is_version = key.value == "format_version" and isinstance(value, ast.Constant)
                        entries[key.value] = {"value": value.value} if is_version else {}
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                entries |= {node.slice.value: {}} if isinstance(node.slice, ast.Constant) else {}
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("save", "update")):
                entries |= {keyword.arg: {} for keyword in node.keywords if keyword.arg}
    return {f"gpu-check {key}": facts for key, facts in entries.items() if key not in NOT_IN_THE_GPU_REPORT.split()}


SECTIONS = {
    collect.__name__: collect
    for collect in (
        python_names,
        handed_objects,
        entry_points,
        flags,
        yaml,
        http,
        inspect_report,
        bench_report,
        gpu_check_report,
    )
}


# The comparison


def split_parameters(written):
    """Returns the names that can be given by position, and each parameter's default, or None if it is required."""
    positional = []
    defaults = {}
    is_keyword_only = False
    for text in written:
        name, _, default = text.partition("=")
        if name.startswith("*"):
            is_keyword_only = True
            continue
        defaults[name] = default or None
        if not is_keyword_only:
            positional.append(name)
    return positional, defaults


def broken_calls(released, current):
    """Yields each way in which a call that suited the released parameters no longer means the same."""
    old_order, old_defaults = split_parameters(released)
    new_order, new_defaults = split_parameters(current)
    for catch_all in "*args", "**kwargs":
        if catch_all in released and catch_all not in current:
            yield f"no longer takes {catch_all}"
    for name, default in old_defaults.items():
        if name not in new_defaults:
            yield f"the parameter {name} is gone"
        elif name in old_order and name not in new_order:
            yield f"the parameter {name} can no longer be given by position"
        elif name in old_order and old_order.index(name) != new_order.index(name):
            yield f"the parameter {name} moved from place {old_order.index(name) + 1} to {new_order.index(name) + 1}"
        elif default is not None and new_defaults[name] is None:
            yield f"the parameter {name} is now required"
        elif default is not None and new_defaults[name] != default:
            yield f"the default of {name} was {default}, and is {new_defaults[name]}"
    for name, default in new_defaults.items():
        if name not in old_defaults and default is None:
            yield f"the new parameter {name} is required"


def broken_facts(released, current):
    for fact, old in released.items():
        new = current.get(fact)
        if fact == "parameters":
            yield from ["is no longer callable"] if new is None else broken_calls(old, new)
        elif fact == "required":  # may shrink
            yield from (f"now requires {name}" for name in new or () if name not in old)
        elif fact == "accepts" and new is None:  # the restriction has been lifted
            continue
        elif fact in ("bases", "choices", "accepts"):  # may grow
            yield from (f"{fact} no longer has {value}" for value in old if value not in (new or ()))
        elif new != old:
            yield f"{fact} was {old}, and is {'gone' if new is None else new}"
    if "parameters" in current and not released:
        yield "was an attribute, and is a method"
    if "async" in current and "async" not in released:
        yield "has become async"


def breaks(released, current):
    """Returns a line for each way in which a section's `current` entries fail a user of the `released` ones."""
    lines = []
    gone = []
    for path, facts in sorted(released.items()):
        if path in current:
            lines += [f"{path}: {problem}" for problem in broken_facts(facts, current[path])]
        elif not path.startswith(tuple(f"{parent}." for parent in gone)):
            gone.append(path)
            lines.append(f"{path}: is gone")
    return lines


def record():
    """Writes one entry to a line, so that a record can be read and searched."""
    sections = []
    for name, collect in SECTIONS.items():
        lines = [f"    {json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(collect().items())]
        sections.append(f'  "{name}": {{\n' + ",\n".join(lines) + "\n  }")
    RELEASES.mkdir(exist_ok=True)
    with (RELEASES / f"{spec_exec.__version__}.json").open("x") as file:
        file.write("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    record()
