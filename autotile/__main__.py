import sys

from autotile.cli import main

sys.exit(main())
