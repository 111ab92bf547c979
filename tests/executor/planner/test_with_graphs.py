"""The planner on a made-up GPU, where a step takes as long as the graph that it is padded to."""

from spec_exec import LlmArgs
from spec_exec.executor.batch import DeviceTimes
from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.runner.graph_cache import GraphCache
from spec_exec.executor.runner.inputs import GraphKey
from spec_exec.modes import ModeNeeds

from simulation import Machine, Simulation

GPU = Machine(free_rows=128, row=0.006, draft_pass=1.3 / 7, noise=0.01)  # a verification takes 7 ms
DEPTH = 11


def often_corrupted(rng):
    return 0.9, rng.random() > 0.55


class GraphSimulation(Simulation):
    def __init__(self, *, tells_of_borrowing):
        super().__init__(GPU, often_corrupted, stops_early=False)
        args = LlmArgs(model="m", max_batch_size=8, cuda_graph_config={})
        needs = ModeNeeds(max_draft_len=DEPTH, max_total_draft_tokens=DEPTH)
        self.dispatcher = GraphDispatcher(args, needs, has_drafter=True)
        self.cache = GraphCache(str, self.dispatcher.widest_keys())
        self.tells_of_borrowing = tells_of_borrowing

    def _times(self, batch, drafting):
        own_key = self.dispatcher.choose(batch)
        if not isinstance(own_key, GraphKey):
            return super()._times(batch, drafting)
        key, is_borrowed = self.cache.choose(own_key, str)
        if key.num_ingest_rows:
            drafting = GPU.draft(max(1, key.draft_len), key.num_ingest_rows)
        busy = GPU.verify(key.num_rows) + drafting
        return DeviceTimes(busy, drafting, is_borrowed=is_borrowed and self.tells_of_borrowing)


def test_the_time_of_a_borrowed_graph_does_not_put_it_off_drafting():
    plain = Simulation(GPU, fixed=0).run(1, 4)
    misled = GraphSimulation(tells_of_borrowing=False)
    told = GraphSimulation(tells_of_borrowing=True)
    assert misled.run(1, 4) < plain < told.run(1, 4) / 1.05

    with_exact_graphs = Simulation(GPU, often_corrupted, stops_early=False)
    with_exact_graphs.run(1, 4)
    assert told.run(1, 12) > 0.96 * with_exact_graphs.run(1, 12) > 1.12 * plain
