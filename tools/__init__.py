"""Tools for working on failwell. They are not part of the package."""
