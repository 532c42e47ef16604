"""`python -m pdajax` is the `pdajax` command."""

from pdajax._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
