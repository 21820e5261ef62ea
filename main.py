"""`python main.py ...` is the same program as `vos-jax ...`."""

from vos_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
