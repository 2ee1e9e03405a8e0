"""Runs clock_stories.py in a process whose wall clock can be moved, for every way of reading it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_jump_of_the_wall_clock_shortens_and_lengthens_no_wait(tmp_path):
    library = tmp_path / "wall_clock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, HERE / "wall_clock.c"], check=True)
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/stories"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE / "clock_stories.py"],
        env=os.environ | {"LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
