"""Collects what `spec-exec inspect` finds, and prints it as text or as JSON."""

import json
from typing import Any

import yaml

from spec_exec.host import format_bytes

REPORT_VERSION = 1
# In text, the entry point prints the error, and the line of `runs` has the suggestions.
_JSON_ONLY_KEYS = ("version", "error", "suggested_drafts")


class InspectReport:
    """The findings so far, in the order in which they were added. Their names are the keys of a stored JSON format.

    Text is printed in instalments, since a probe takes a while. JSON is printed once, at the end.
    """

    def __init__(self, target: str, *, as_json: bool) -> None:
        self._as_json = as_json
        self._findings: dict[str, Any] = {"version": REPORT_VERSION, "target": target}
        self._printed_keys: set[str] = set()

    def add(self, /, **findings: Any) -> None:
        self._findings.update(findings)

    def print_progress(self) -> None:
        """Prints the findings that are not printed yet, unless the output is JSON."""
        if self._as_json:
            return
        for key, value in self._findings.items():
            if key not in self._printed_keys and key not in _JSON_ONLY_KEYS:
                self._printed_keys.add(key)
                print(_format_finding(key, value), flush=True)

    def finish(self) -> None:
        """Prints the rest of the text, or the whole JSON object."""
        if self._as_json:
            print(json.dumps(self._findings, indent=2))
        else:
            self.print_progress()


def _format_finding(key: str, value: Any) -> str:
    if key == "memory":
        return _format_memory(value)
    if key == "probe":
        return _format_probe(value)
    return _format_line(key.replace("_", " "), value)


def _format_line(label: str, value: object) -> str:
    if value in (None, []):
        value = "-"
    elif isinstance(value, bool):
        value = "yes" if value else "no"
    return f"{label:<20}{value}"


def _format_memory(memory: dict[str, Any]) -> str:
    weights = format_bytes(memory["target_bytes"])
    if memory["draft_bytes"]:
        weights += f", and at most {format_bytes(memory['draft_bytes'])} for the drafter"

    kv_cache = f"{memory['kv_bytes_per_token'] / 1e3:.1f} kB a token"
    if memory["window_bytes_per_token"]:
        kv_cache += f" ({memory['window_bytes_per_token'] / 1e3:.1f} kB of that only within the window)"
    if memory["state_bytes_per_request"]:
        kv_cache += f" and {format_bytes(memory['state_bytes_per_request'])} a request"
    available = format_bytes(memory["available_bytes"])
    if memory["kv_pool_bytes"]:
        kv_cache += f", up to {format_bytes(memory['kv_pool_bytes'])}"
    else:
        available += ", which is too little"

    lines = [_format_line("weights", weights), _format_line("KV cache", kv_cache)]
    if memory["ranks"] > 1:
        lines.insert(0, _format_line("ranks", f"{memory['ranks']}, and each has the sizes below"))
    if memory["max_seq_len"]:
        context = f"{memory['max_seq_len']:,} tokens, in a pool of {memory['kv_pool_tokens']:,}"
        lines.append(_format_line("longest context", context))
    if memory["peak_bytes"] is not None:
        program = f"Python and its libraries take {format_bytes(memory['program_bytes'])} of it"
        peak = f"about {format_bytes(memory['peak_bytes'])} plus the KV in use; {program}"
        lines.append(_format_line("peak memory", peak))
    lines.append(_format_line("available", available))
    return "\n".join(lines)


def _format_probe(probe: dict[str, Any]) -> str:
    """Formats a line for each trial, the verdict, and the YAML of a better configuration if one was found."""
    lines = ["", "accept length  share of steps that accept draft 1, 2, ..."]
    for trial in probe["trials"]:
        rates = " ".join(f"{rate:.2f}" for rate in trial["acceptance_by_position"])
        changes = ", ".join(f"{key}: {json.dumps(value)}" for key, value in trial["changes"].items())
        lines.append(f"{trial['accept_length']:<15.2f}{rates}  ({changes or 'as given'}; {trial['steps']} steps)")
    lines += ["", probe["verdict"]]
    if probe["better"] is not None:
        lines += ["", yaml.safe_dump(probe["better"], sort_keys=False).rstrip()]
    return "\n".join(lines)
