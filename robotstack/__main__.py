import sys

from robotstack.cli.main import main

sys.exit(main())
