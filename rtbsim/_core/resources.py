"""Locate the bundled scenarios and agents."""

from pathlib import Path


def list_bundled_files(category: str) -> dict[str, Path]:
    """Return the files of `category`, which is "scenarios" or "agents", by name."""
    package = Path(__file__).parents[1]
    # They are inside the package in a wheel, and beside it in a checkout.
    root = package / "data" if (package / "data").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / category).glob("[!_]*.py"))}
