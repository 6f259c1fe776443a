from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/uv/bin/uv"
