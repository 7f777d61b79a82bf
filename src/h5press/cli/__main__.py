import sys

from h5press.cli.main import main

sys.exit(main())
