"""The back ends, which execute a pass, and the plans and graphs that they keep between calls."""
