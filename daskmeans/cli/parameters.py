"""One flag for each ``KMeans`` parameter but ``n_clusters`` and those of the input. The estimator validates them."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from daskmeans.cli.inputs import parse_integer, parse_names

VerboseOption = Annotated[bool, Option("--verbose/--quiet", help="Report progress on stderr.")]
RandomStateOption = Annotated[int | None, Option(metavar="SEED", help="Seed for a reproducible result.")]


def parse_feature_weights(text: str | None) -> Any:
    """Return a list for ``1,0.5``, a mapping for ``age=1,income=0.5``, and otherwise `text`, which is a source."""
    if not text or "://" in text:
        return text
    items = [item.rpartition("=") for item in parse_names([text])]
    try:
        weights = [float(weight) for _, _, weight in items]
    except ValueError:
        return text
    names = [name for name, _, _ in items]
    if any(names) and not (all(names) and len(set(names)) == len(names)):
        raise ValueError(f"--feature-weights must name each feature once, or none; got {text!r}.")
    return dict(zip(names, weights, strict=True)) if any(names) else weights


@dataclass(frozen=True, kw_only=True)
class SharedParameterOptions:
    """The parameters that ``select_n_clusters`` has too."""

    metric: Annotated[str, Option(metavar="NAME", help="euclidean, cosine or kl.")] = "euclidean"
    tol: Annotated[
        float, Option(metavar="FRACTION", help="Stop when an update gains less than this fraction of the inertia.")
    ] = 1e-4
    random_state: RandomStateOption = None
    nan_policy: Annotated[str, Option(metavar="NAME", help="For rows with undeclared NaN: raise or omit.")] = "raise"
    standardize: Annotated[bool, Option("--standardize", help="Scale each feature to unit variance.")] = False
    feature_weights: Annotated[
        str | None,
        Option(metavar="WEIGHTS", help="A weight per feature: 1,0.5 or age=1,income=0.5 or a source, as area.nc/area."),
    ] = None
    verbose: VerboseOption = True

    def get_parameters(self) -> dict[str, Any]:
        """Return the estimator parameters of these flags."""
        return asdict(self) | {"feature_weights": parse_feature_weights(self.feature_weights)}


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
    min_cluster_size: Annotated[int | None, Option(metavar="ROWS", help="Least row count of a cluster.")] = None
    max_cluster_size: Annotated[int | None, Option(metavar="ROWS", help="Greatest row count of a cluster.")] = None
    n_init: Annotated[str, Option(metavar="N|auto", help="Number of restarts; the lowest inertia wins.")] = "auto"
    max_iter: Annotated[int, Option(metavar="N", help="Maximum number of iterations.")] = 300
    checkpoint: Annotated[
        str | None, Option(metavar="PATH", help="Save progress to this file. The same command resumes from it.")
    ] = None

    def get_parameters(self) -> dict[str, Any]:
        return super().get_parameters() | {"n_init": parse_integer(self.n_init)}
