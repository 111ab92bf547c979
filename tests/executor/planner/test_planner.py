"""The planner's decisions, on made-up machines whose best choices can be found by trying all."""

import numpy as np
import pytest

from spec_exec import SamplingParams
from spec_exec.executor.planner.calibration import Calibration
from spec_exec.executor.planner.forecast import CostContext
from spec_exec.executor.planner.online_fit import OnlineFit
from spec_exec.executor.requests.allocation import Allocation
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource

from simulation import Machine, Simulation, boastful, clueless, honest, two_guesses

MACHINES = {
    "six free rows": Machine(),
    "fourteen free rows": Machine(free_rows=14, row=0.07),
    "dear rows": Machine(free_rows=3, row=0.3, draft_pass=0.1),
    "accelerator": Machine(free_rows=128, row=0.006),
    "dear drafter": Machine(draft_pass=0.4),
}


@pytest.mark.parametrize("stops_early", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("clients", "requests"), [(1, 12), (4, 24), (16, 96)])
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.sampled(3)
def test_it_keeps_up_with_the_best_fixed_length(machine, clients, requests, stops_early):
    lengths = (0, 1, 2, 3, 5) if clients < 16 else (0, 1)
    best = max(Simulation(MACHINES[machine], fixed=length).run(clients, requests) for length in lengths)
    assert Simulation(MACHINES[machine], stops_early=stops_early).run(clients, requests) > 0.96 * best


def test_it_stops_under_load_and_resumes_after_it():
    sim = Simulation(MACHINES["dear rows"])
    alone = sim.run(1, 6)
    sim.run(32, 64)
    assert sim.draftless["does_not_pay"] > 0.9 * len(sim.decodes)
    assert sim.run(1, 6) > 0.9 * alone > 1.3


def test_it_gives_up_on_a_confident_fool_and_notices_when_it_improves():
    sim = Simulation(Machine(), boastful)
    assert sim.run(1, 12) > 0.96 * Simulation(Machine(), fixed=0).run(1, 12)
    assert sim.draftless["does_not_pay"] > 0.8 * len(sim.decodes)
    sim.drafter = honest
    sim.run(1, 8)
    assert sim.run(1, 4) > 1.9


def test_a_clueless_drafter_is_soon_left_alone():
    sim = Simulation(Machine(draft_pass=0.2), clueless)
    assert sim.run(1, 6) > 0.97 * Simulation(Machine(), fixed=0).run(1, 6)
    assert sim.draftless["does_not_pay"] > 0.9 * len(sim.decodes)


def test_leaves_pay_where_rows_are_free_and_cost_nothing_where_they_are_dear():
    def gain(machine):
        return Simulation(machine, two_guesses).run(1, 24) / Simulation(machine, honest).run(1, 24)

    assert gain(MACHINES["fourteen free rows"]) > 1.05
    assert gain(MACHINES["dear rows"]) > 0.98


def test_it_follows_a_machine_whose_rows_get_dearer():
    sim, dearer = Simulation(MACHINES["fourteen free rows"]), Machine(free_rows=2, row=0.6)
    sim.run(1, 8)
    sim.machine = dearer
    sim.run(1, 8)
    assert sim.run(1, 8) > 0.95 * max(Simulation(dearer, fixed=length).run(1, 8) for length in (1, 2))


def test_it_tries_a_drafter_again_that_once_was_slow():
    sim = Simulation(Machine(draft_pass=2))
    sim.run(1, 2)
    sim.machine = Machine()
    sim.run(1, 30)
    assert sim.run(1, 4) > 1.9


def test_requests_that_cannot_start_do_not_count_as_load():
    sim = Simulation(MACHINES["dear rows"], num_pages=5, policy="GUARANTEED_NO_EVICT")  # room for one
    assert sim.run(30, 30) > 0.95 * Simulation(MACHINES["dear rows"]).run(1, 30)


def test_a_row_goes_to_the_likeliest_draft_of_any_request():
    sim = Simulation(Machine())
    sim.run(3, 18)
    steps = [
        [entry.num_drafts for entry in step.entries]
        for step in sim.reports
        if step.is_steady and len(step.entries) == 3
    ]
    assert sum(len(set(counts)) > 1 for counts in steps) > len(steps) / 2
    first = [(entry.num_drafts > 0, entry.drafts.confidences[0]) for entry in sim.decodes if entry.drafts]
    verified, dropped = (np.mean([claim for kept, claim in first if kept == wanted]) for wanted in (True, False))
    assert verified > 0.8 > 0.5 > dropped
    assert sim.draftless["unlikely_drafts"] > 0


class PapersPrices:
    """Steps of 1, 2 and 3 rows run at 1, 0.5 and 0.45 a second."""

    class verify:
        scores = 0

    def next_row(self, num_before):
        return {1: 1 / 0.5 - 1, 2: 1 / 0.45 - 1 / 0.5}[num_before]


@pytest.mark.parametrize(("rejection", "share_of_a"), [(True, 0.7), (False, 0.85)])
def test_the_counter_example_of_the_dspark_paper(rejection, share_of_a):
    """The target yields A with 0.7, the drafter with 0.5, and its second confidence gives its first draft away.

    The search that exact matching allows would bias rejection sampling.
    """
    sim, emitted = Simulation(Machine()), 0
    sim.run(1, 1)  # past the drafter's trial
    sim.planner._context = CostContext(costs=PapersPrices(), tokens_per_second=1, num_requests=1)
    sim.planner._calibrator = lambda request, source: lambda confidence: confidence
    request = sim.decodes[0].request
    request.drafts_shape_output, request.params = rejection, SamplingParams(temperature=1)
    for second_confidence, a_if_verified in (0.9, 1), (0, 1 - 0.3 / 0.5):  # after A, after B
        drafts = DraftRecord(DraftSource.DEVICE, [0, 0], [0.8, second_confidence], [0, 1])
        allocation = Allocation(request=request, slot=0, pages=[], num_cached=0, num_draft_cached=0, drafts=drafts)
        (rows,) = sim.planner.choose_drafts([(allocation, 2)], 0)
        emitted += 0.5 * (a_if_verified if rows else 0.7)
    assert emitted == pytest.approx(share_of_a)


def test_calibration_learns_what_each_claim_is_worth():
    calibration, rng, truth = Calibration(), np.random.default_rng(0), {0.2: 0.5, 0.6: 0.1, 0.95: 0.7}
    for _ in range(600):
        for claim, chance in truth.items():
            calibration.observe(claim, rng.random() < chance)
    assert {claim: calibration.probability(claim) for claim in truth} == pytest.approx(truth, abs=0.06)


def test_a_fit_survives_noise_stalls_and_a_slower_machine():
    fit, rng, truth = OnlineFit(np.ones(2), np.eye(2)), np.random.default_rng(0), np.array([0.1, 0.004])
    for slowness in 1, 3:
        for step in range(300):
            features = np.array([1, rng.integers(1, 30)])
            stall = 20 if step % 50 == 7 else 1
            fit.observe(features, features @ truth * slowness * stall * rng.lognormal(0, 0.05))
        assert fit.mean == pytest.approx(truth * slowness, rel=0.2)
