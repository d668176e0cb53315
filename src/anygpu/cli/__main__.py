"""`python -m anygpu.cli`, for where the `anygpu` script is not on the PATH."""

import sys

from anygpu.cli.main import main

sys.exit(main())
