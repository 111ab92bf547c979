"""What is settled before any rank starts. Real MPI is in integration/."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import AuthenticationError
from threading import Thread

import pytest

from spec_exec import LLM, ConfigError
from spec_exec.distributed import environment, job
from spec_exec.distributed.group import Group
from spec_exec.distributed.link import Handover

from tiny_models import TARGET


@pytest.fixture(autouse=True)
def no_ranks(monkeypatch, no_weights_fetched):
    monkeypatch.setattr(job.Job, "__init__", lambda *_: pytest.fail("ranks were started"))


@pytest.mark.parametrize(
    ("size", "variables", "message"),
    [
        (3, {}, r"4 heads \(2 for KV\) do not divide among 3 ranks. Choose from 1, 2, 4"),
        (0, {}, "tensor_parallel_size: should be greater"),
        (2, {"SPEC_EXEC_RANKS": "4:key:folder"}, "is 2, but spec-exec-launch runs on 4"),
        (1, {"SPEC_EXEC_RANKS": "2:key:folder"}, "is 1, but spec-exec-launch runs on 2"),
        *(
            (2, {name: "2"}, "launched 2 times.*Put spec-exec-launch before it")
            for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
        ),
    ],
)
def test_a_wrong_number_of_ranks_is_refused(monkeypatch, size, variables, message):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with pytest.raises(ConfigError, match=message):
        LLM(TARGET, tensor_parallel_size=size)


@pytest.mark.parametrize("missing", ["mpi4py", "mpiexec"])
def test_missing_mpi_is_named(monkeypatch, missing):
    monkeypatch.setattr(
        *((importlib.util, "find_spec") if missing == "mpi4py" else (job, "_find_mpiexec")), lambda *_: None
    )
    with pytest.raises(ConfigError, match=rf"{missing} is missing.*spec-exec\[mpi\]"):
        LLM(TARGET, tensor_parallel_size=2)


def test_the_launcher_names_missing_mpi_too():
    code = "import sys; sys.modules['mpi4py'] = None; from spec_exec.distributed.launch import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "true"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("error: MPI cannot be used")


def test_only_a_rank_has_its_variables_stripped(monkeypatch):
    own = {"UCX_TLS": "tcp", "SLURM_NTASKS": "4", "OMPI_ALLOW_RUN_AS_ROOT": "1", "HOME": "/h"}
    monkeypatch.setattr(os, "environ", own)
    assert (own.keys() - environment.outside_the_job().keys(), environment.launched_size()) == ({"SLURM_NTASKS"}, 1)
    monkeypatch.setattr(os, "environ", own | {"PMIX_RANK": "0"})
    assert environment.outside_the_job().keys() == {"OMPI_ALLOW_RUN_AS_ROOT", "HOME"}


def test_a_long_temporary_folder_is_not_used_for_the_socket(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with (handover := Handover.fresh(2)).listen() as listener:
        assert listener.getsockname() == handover.address
    shutil.rmtree(handover.folder)


def test_a_link_needs_the_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has to be short
    handover, refusals = Handover(2, "right", "."), []

    def connect():
        with pytest.raises(AuthenticationError) as refusal:
            handover._replace(key="wrong").connect()
        refusals.append(refusal)

    with handover.listen() as listener:
        (client := Thread(target=connect)).start()
        with pytest.raises(AuthenticationError):
            handover.accept(listener)
    client.join()
    assert refusals


@pytest.mark.parametrize(
    ("count", "unit", "cuts"), [(10, 1, [3, 6, 10]), (320, 64, [64, 192, 320]), (128, 64, [42, 85, 128])]
)
def test_shards_cover_everything_once(count, unit, cuts):
    assert [Group(rank, 3).shard(count, unit) for rank in range(3)] == list(map(slice, [0, *cuts], cuts))


def test_shard_also_has_its_released_name():
    assert Group(rank=1, size=3).share(320, unit=64) == slice(64, 192)
