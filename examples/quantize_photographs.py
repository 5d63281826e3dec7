"""Compress two photographs to 16 colors each, reading their pixels from a Zarr store on a local cluster.

The photographs ship with scikit-learn under the CC BY 2.0 license. docs/examples.md has their credits.
"""

import logging
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import zarr
from distributed import Client
from PIL import Image
from sklearn.datasets import load_sample_image

from daskmeans import KMeans


def quantize_photograph(name: str, color_count: int, output_directory: Path) -> None:
    pixels, source = load_sample_image(f"{name}.jpg"), f"{output_directory}/photographs.zarr/{name}"
    zarr.create_array(source, data=pixels, chunks=(128, 128, 3), dimension_names=("y", "x", "color"), overwrite=True)

    model = KMeans(color_count, feature_axis="color", random_state=0).fit(source)

    image = Image.fromarray(model.labels_.compute().astype(np.uint8))
    image.putpalette(model.cluster_centers_.round().astype(np.uint8).tobytes())
    image.save(path := output_directory / f"{name}.png", optimize=True)
    original_count = len(np.unique(pixels @ [1 << 16, 1 << 8, 1]))
    psnr = 10 * np.log10(255**2 * pixels.size / model.inertia_)
    print(f"{path}: {original_count:,} colors reduced to {color_count}, PSNR {psnr:.1f} dB")


def main(
    color_count: Annotated[int, typer.Option(min=1, max=256)] = 16, output_directory: Path = Path("output")
) -> None:
    # Workers can log a harmless heartbeat error as they shut down. The errors of tasks still reach the client.
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.CRITICAL):
        for name in "china", "flower":
            quantize_photograph(name, color_count, output_directory)


if __name__ == "__main__":
    typer.run(main)
