"""Runs code in a new Python process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*scripts, flags=(), **environment):
    """Run the scripts as one, and return what they print."""
    command = [sys.executable, *flags, "-c", "\n".join(map(textwrap.dedent, scripts))]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
