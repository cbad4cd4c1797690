"""Tune the presets in data/presets: `python data/training/presets.py`."""

from pathlib import Path

import holdover

if __name__ == "__main__":
    for model in ("demo", "google/ddpm-cifar10-32"):
        trial = holdover.Study(*holdover.load(model)).tune(steps=8)
        trial.config.save(Path(__file__).parents[1] / "presets" / f"{Path(model).name}.json")
        print(trial)
