"""Segment a real photo with the shipped weights, then train and score on generated ones."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from skimage import data

from hybridseg.data.phantoms import write_retina_phantoms

CHECKOUT = Path(__file__).resolve().parents[1]
BUNDLE = CHECKOUT / "bundles/pda_unet_retina"


def run(command: str, config: Path, source: Path, target: Path, *flags: str) -> None:
    words = ["-m", "monai.bundle", "run", command, "--config_file", str(config)]
    words += ["--dataset_dir", str(source), "--output_dir", str(target), *flags]
    print(f"\n$ python {shlex.join(words)}", flush=True)
    # MONAI warns on every run that a config is code. These configs are our own.
    status = subprocess.call([sys.executable, "-W", "ignore:parsing config_file", *words])
    if status:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser("tools/demo", description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=CHECKOUT / "runs")
    parent = parser.parse_args().output_dir
    parent.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="demo-", dir=parent)).resolve()

    Image.fromarray(data.retina()).save(out / "retina.png")
    run("inference", BUNDLE / "configs/inference.json", out / "retina.png", out / "retina")

    write_retina_phantoms(out / "data/train", range(5))
    write_retina_phantoms(out / "data/test", range(5, 8))
    run("training", BUNDLE / "configs/train.json", out / "data", out / "run",
        "--max_minutes", "0.6", "--steps_per_epoch", "50", "--val_interval", "2")  # fmt: skip
    run("inference", out / "run/configs/inference.json", out / "data/test/images", out / "masks")
    run("evaluation", out / "run/configs/evaluate.json", out / "data", out / "scores")

    print(
        f"\nThe real photo, with the shipped weights: {out / 'retina/report.html'}"
        f"\nThe trained bundle's card and curves:     {out / 'run/docs/README.md'}"
        f"\nIts masks of generated photos:            {out / 'masks/report.html'}"
        f"\nIts scores:                               {out / 'scores/report.html'}"
    )


if __name__ == "__main__":
    main()
