"""The import names of the tools that Luciola succeeds, such as `hfai`, as names of Luciola's own modules."""

from luciola.compat._aliases import install

__all__ = ["install"]
