"""`python -m hedgerow`."""

from .cli import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main()
