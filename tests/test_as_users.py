"""XLA's flags hold for a whole process, so the tests that must compile as users' programs do get one of their own."""

import subprocess
import sys

from support import ROOT


def test_those_marked_as_users():
    command = [sys.executable, "-m", "pytest", "-n0", "-m", "as_users", "--as-users-compile", "-p", "no:cacheprovider"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout
