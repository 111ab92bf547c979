"""Measures what speculation costs where it cannot pay, and what is left of its gain beside a busy process."""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.session import Session
from spec_exec.bench.workload import Item, Workload, from_file


class BesideBusyProcess(Contender):
    """Another contender, run while a second process keeps one core busy."""

    def __init__(self, inner: Contender) -> None:
        self.name = f"{inner.name}, beside a busy process"
        self.facts = inner.facts
        self._inner = inner

    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return await self._inner.ask(item, workload, salt)
            finally:
                busy.kill()


def random_drafter(args: argparse.Namespace, workload: Workload) -> None:
    """Races plain decoding against a drafter that has the real one's shape, but random weights."""
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.draft)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.draft).save_pretrained(folder)
        session.load({"model": args.model, "speculative_config": {"speculative_model": folder}}, control=True)
        session.run(workload, concurrencies=[1], rounds=1).show()


def no_repeats(args: argparse.Namespace, workload: Workload) -> None:
    """Races plain decoding against the suffix automaton (SA), while no pair of tokens may occur twice.

    SA then finds matches all the time, and every draft is wrong.
    """
    workload = replace(workload, extra_fields={"no_repeat_ngram_size": 2})
    with Session() as session:
        session.load({"model": args.model, "speculative_config": {"decoding_type": "SA"}}, control=True)
        session.run(workload, concurrencies=[1], rounds=1).show()


def busy_process(args: argparse.Namespace, workload: Workload) -> None:
    """Races speculation alone against speculation beside a busy process."""
    with Session() as session:
        session.load({"model": args.model, "speculative_config": {"speculative_model": args.draft}})
        speculative = session.contenders[-1]
        session.contenders = [speculative, BesideBusyProcess(speculative)]
        session.run(workload, concurrencies=[1], rounds=1).show()


def main() -> None:
    cases = {"random_drafter": random_drafter, "no_repeats": no_repeats, "busy_process": busy_process}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--case", choices=cases, action="append")
    args = parser.parse_args()

    workload = from_file(args.prompts, args.num_prompts, raw=False)
    for name in args.case or cases:
        print(f"\n== {name}", flush=True)
        cases[name](args, workload)


if __name__ == "__main__":
    main()
