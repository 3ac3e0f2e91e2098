import sys

from anpd.cli.main import main

sys.exit(main())
