"""`python -m xbackend`: how launchers start a worker."""

from xbackend.cli.app import main

if __name__ == "__main__":
    main()
