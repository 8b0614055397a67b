import sys

from fxlab.cli import main

sys.exit(main())
