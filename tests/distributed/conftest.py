import filelock
import pytest

from tests.distributed.commands import TRAIN, run


@pytest.fixture(scope="session")
def plain_run(shared_temp):
    """The workdir of one uninterrupted process with four devices."""
    workdir = shared_temp / "plain_run"
    with filelock.FileLock(f"{workdir}.lock"):
        if not (workdir / "report.html").exists():
            run([*TRAIN, f"--workdir={workdir}"])
    return workdir
