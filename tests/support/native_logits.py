"""Runs a native model over a fixed text, without an executor."""

from itertools import accumulate

import torch

from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import Ragged, create_kernels
from spec_exec.models.batch import Sequences, SlotState
from spec_exec.models.causal_lm import CausalLM

TOKENS = torch.randint(300, (70,), generator=torch.Generator().manual_seed(0))


def our_logits(folder, backend="cpu", group=ALONE, chunks=(40, 1, 1, 28), expert_parallel_size=1):
    """In chunks, so that the cache is read back."""
    checkpoint = open_checkpoint(str(folder))
    kernels = create_kernels(backend, torch.float32, 2 // group.size or 1)
    model = CausalLM(
        checkpoint, read_decoder_spec(checkpoint), kernels, group, expert_parallel_size=expert_parallel_size
    )
    caches = [kernels.allocate_kv(shape, 5, 16) for shape in model.kv_layers]
    caches += [kernels.allocate_states(shape, 1, 1, 0) for shape in model.state_layers]
    state = SlotState(kernels, 1, 80, 16)
    state.tokens[0, :70], state.page_table[0] = TOKENS, torch.tensor([3, 0, 4, 1, 2])
    sequences, logits = Sequences.select(state, torch.tensor([0]), 5), []
    for start, count in zip(accumulate(chunks, initial=0), chunks, strict=False):
        rows = Ragged.of(torch.tensor([count]), count)
        settling = sequences.settling(state.num_settled, torch.tensor([start + count]))
        batch = settling.stored_rows(rows, torch.tensor([start]), torch.tensor([70]))
        logits.append(model.logits(model.forward(batch, caches).hidden))
    return torch.cat(logits)
