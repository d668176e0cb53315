"""Hard operations written in easy ones, on a GraphBuilder."""
