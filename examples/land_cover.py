"""Classify the pixels of a multi-band GeoTIFF, and write the classes as a GeoTIFF on the same grid."""

from pathlib import Path
from typing import Annotated

import numpy as np
import rasterio
import typer
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from daskmeans import KMeans, write_array

BAND_NAMES = "blue", "green", "red", "near infrared"
# Invented reflectances, times 10,000, of water, sand, fields, forest and rock.
SPECTRA = np.array(
    [
        [700, 550, 300, 150],
        [2200, 2700, 3200, 3700],
        [650, 1100, 850, 4500],
        [300, 550, 350, 2800],
        [1400, 1500, 1600, 1900],
    ]
)


def generate_scene(path: Path, size: int = 400) -> Path:
    """Write a synthetic coast, whose cover follows a random terrain. The corner outside the swath is nodata."""
    generator = np.random.default_rng(0)
    terrain = sum(scale * gaussian_filter(generator.normal(size=(size, size)), scale) * scale for scale in (3, 9, 27))
    cover = np.digitize(terrain, np.quantile(terrain, [0.35, 0.42, 0.68, 0.92]))
    bands = (SPECTRA[cover] * generator.normal(1, 0.06, (size, size, 4))).transpose(2, 0, 1).astype(np.uint16)
    bands[:, np.tri(size, k=-3 * size // 4, dtype=bool)] = 0
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_600_000), "nodata": 0}
    with rasterio.open(path, "w", "GTiff", size, size, len(bands), dtype=bands.dtype, **grid) as file:
        file.write(bands)
        file.descriptions = BAND_NAMES
    return path


def main(
    source: Annotated[str | None, typer.Argument(help="A GeoTIFF. By default, a synthetic scene.")] = None,
    n_clusters: int = 5,
    output_directory: Path = Path("output"),
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    title = "Land cover" if source else "Land cover (synthetic scene)"
    source = source or str(generate_scene(output_directory / "synthetic_scene.tif"))

    # The bands are the features. Pixels that are nodata in the source are nodata in the result.
    model = KMeans(n_clusters, random_state=0).fit(source)
    write_array(model.labels_, classes_path := output_directory / "land_cover.tif", overwrite=True)
    result = model.to_xarray()
    print(title)
    print(result["center"].to_pandas().assign(pixels=result["size"].to_numpy()).round(1))

    map_axes, spectrum_axes = (figure := Figure((9, 4), layout="constrained")).subplots(1, 2)
    with rasterio.open(classes_path) as file:
        step = -(-max(file.shape) // 1000)  # The picture needs no more pixels per side.
        classes = file.read(1, out_shape=(file.height // step, file.width // step), masked=True)
        colors = np.array([file.colormap(1)[label] for label in range(n_clusters)]) / 255
        left, bottom, right, top = file.bounds
    image = np.where(np.ma.getmaskarray(classes)[..., None], 0, colors[classes.filled(0)])
    map_axes.imshow(image, extent=(left, right, bottom, top), interpolation="nearest")
    map_axes.ticklabel_format(style="plain", useOffset=False)
    map_axes.locator_params(nbins=4)
    map_axes.set_title(title)
    for label, (_, spectrum) in enumerate(result["center"].to_pandas().rename(columns=str).iterrows()):
        spectrum_axes.plot(spectrum, marker="o", color=colors[label], label=label)
    spectrum_axes.set(title="Center of each class", xlabel="band")
    spectrum_axes.legend()
    figure.savefig(output_directory / "land_cover.png")


if __name__ == "__main__":
    typer.run(main)
