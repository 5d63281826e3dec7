"""One flag for each ``KMeans`` parameter but ``n_clusters``. The estimator validates the values."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from daskmeans.cli.inputs import FeatureAxisOption, open_named_features, parse_integer

if TYPE_CHECKING:
    from daskmeans.io.source import Source

VerboseOption = Annotated[bool, Option("--verbose/--quiet", help="Report progress on stderr.")]


@dataclass(frozen=True, kw_only=True)
class SharedParameterOptions:
    """The parameters that ``select_n_clusters`` has too."""

    metric: Annotated[str, Option(metavar="NAME", help="euclidean, cosine or kl.")] = "euclidean"
    tol: Annotated[
        float, Option(metavar="FRACTION", help="Stop when an update gains less than this fraction of the inertia.")
    ] = 1e-4
    random_state: Annotated[int | None, Option(metavar="SEED", help="Seed for a reproducible result.")] = None
    feature_axis: FeatureAxisOption = None
    nan_policy: Annotated[str, Option(metavar="NAME", help="For rows with undeclared NaN: raise or omit.")] = "raise"
    standardize: Annotated[bool, Option("--standardize", help="Scale each feature to unit variance.")] = False
    verbose: VerboseOption = True

    def get_shared_parameters(self) -> dict[str, Any]:
        return asdict(self) | {"feature_axis": parse_integer(self.feature_axis)}


@dataclass(frozen=True, kw_only=True)
class ParameterOptions(SharedParameterOptions):
    init: Annotated[
        str,
        Option(
            metavar="METHOD|SOURCE",
            help="'k-means||', k-means++, random, random-partition, a source of centers or a model file.",
        ),
    ] = "k-means||"
    algorithm: Annotated[str, Option(metavar="NAME", help="auto, lloyd or hartigan.")] = "auto"
    n_init: Annotated[str, Option(metavar="N|auto", help="Number of restarts; the lowest inertia wins.")] = "auto"
    max_iter: Annotated[int, Option(metavar="N", help="Maximum number of iterations.")] = 300
    checkpoint: Annotated[
        str | None, Option(metavar="PATH", help="Save progress to this file. The same command resumes from it.")
    ] = None

    def get_parameters(self, source: Source) -> dict[str, Any]:
        """Return the keyword arguments of ``KMeans``."""
        return self.get_shared_parameters() | {
            "init": load_init(self.init, source),
            "n_init": parse_integer(self.n_init),
        }


def load_init(init: str, source: Source) -> Any:
    """Return the centers that `init` names, in the feature order of `source`, or else `init` as a method name."""
    import numpy as np

    from daskmeans import KMeans
    from daskmeans.io.location import parse_location

    if init.lower().endswith(".npz"):
        return KMeans.load(init).cluster_centers_
    if parse_location(init).format is None:
        return init
    centers = open_named_features(init, source.feature_names).to_dask().compute()
    return np.ma.filled(centers.astype(np.float64), np.nan)
