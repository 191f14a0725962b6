"""Run a command with stand-in devices attached: python -m tests.rig SM8750,SM8650 pytest --device all"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import Rig

if len(sys.argv) < 3:
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as folder, contextlib.closing(Rig(Path(folder))) as rig:
    for soc in sys.argv[1].split(","):
        print(f"rig: {rig.add(soc).serial} stands in for {soc}, and runs on the emulator", flush=True)
    status = subprocess.call(sys.argv[2:], env=os.environ | rig.environment)
sys.exit(status)
