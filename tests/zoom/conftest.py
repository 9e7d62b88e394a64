import shutil

import pytest

from map_agent.cli import main


@pytest.fixture(scope="module")
def windows(shared, tmp_path_factory):
    """Questions about 512 px windows of two real scenes."""
    folder = tmp_path_factory.mktemp("windows")
    for name in ("images/P1888.png", "images/P0706.png", "labelTxt/P1888.txt", "labelTxt/P0706.txt"):
        shutil.copy(shared / "aerial/dota" / name, folder)
    flags = ["--window=512", "--per_scene=1", "--splits=Train=0.5,Validation=0.5"]
    main.main(["build", f"--images={folder}", f"--labels={folder}", f"--out={folder}/out", *flags])
    return folder / "out"
