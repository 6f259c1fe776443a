"""Rewrites the generated files. Run it from the root of the repository."""

from quantcal_operator.crd import FILES, render

for path in FILES:
    path.write_text(render())
    print(f"wrote {path}")
