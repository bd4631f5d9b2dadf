"""`fusion="graph"`: capture, simplify, rewrite, prove, lower. `program.build` runs them in that order."""
