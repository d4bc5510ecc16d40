"""Build the API reference from the docstrings, into build/reference. A warning is an error.

python docs/reference.py
"""

import warnings
from pathlib import Path

import pdoc

PARTS = ("agents", "cli", "envs", "evaluation", "protocols", "studies")
INTEGRATIONS = ("sb3", "torch", "wandb", "dask")

if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "build" / "reference"
    warnings.filterwarnings("error", module="pdoc")
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(
        "reweigh",
        *(f"reweigh.{name}" for name in PARTS),
        *(f"reweigh.integrations.{name}" for name in INTEGRATIONS),
        output_directory=folder,
    )
    print(f"Wrote {folder / 'index.html'}")
