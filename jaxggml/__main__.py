import sys

from jaxggml._cli import main

sys.exit(main())
