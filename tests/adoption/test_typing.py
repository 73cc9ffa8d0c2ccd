import subprocess
import sys
from pathlib import Path

from tests.adoption.support import ROOT


def test_a_users_sagas_type_check_and_their_mistakes_do_not():
    usage = Path(__file__).with_name("typing_usage.py")
    # In the project's folder, to use the cache that its own type check leaves.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", usage]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
