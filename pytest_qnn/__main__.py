import sys

from pytest_qnn.cli import main

sys.exit(main())
