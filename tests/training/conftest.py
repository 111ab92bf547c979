import pytest

from spec_exec.training import train

from records import write_records
from tiny_models import TARGET


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "records.txt", 30)


@pytest.fixture
def run(dataset, tmp_path):
    """Makes the shortest of runs, into a folder of the test's own."""

    def run(out="out", target=TARGET, **options):
        defaults = {"steps": 4, "anchors_per_step": 64, "minutes": 100}
        if "answers_from" not in options:
            defaults["dataset"] = dataset
        return train(target, tmp_path / out, **defaults | options)

    return run
