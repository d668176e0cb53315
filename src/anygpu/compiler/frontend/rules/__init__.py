"""One rule for each operation. Importing a module here registers its rules."""

from anygpu.compiler.frontend.rules import control  # noqa: F401
