import sys

from openrlhf_lapo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
