"""Conversion of a fitted estimator to and from the model file."""

import base64
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmeans.estimators.center_cache import get_packed_centers
from daskmeans.estimators.initial_centers import open_centers, read_centers
from daskmeans.io.archive import PathLike, read_archive, write_archive
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.location import get_filesystem, parse_location
from daskmeans.io.redaction import redact_errors, redact_urls

# Each fitted array with its axes: k for clusters, d for features, m for moved rows and p for (index, label).
_ARRAYS = {
    "cluster_centers_": "kd",
    "cluster_sizes_": "k",
    "cluster_weights_": "k",
    "cluster_offsets_": "k",
    "label_offsets_": "k",
    "moved_rows_": "mp",
    "scale_": "d",
    "feature_weights_": "d",
}
_REQUIRED = ("cluster_centers_", "cluster_sizes_", "cluster_weights_", "inertia_", "n_iter_", "n_features_in_")
# The parameters that format version 1 lacks. They are stored only if they differ from these defaults.
_VERSION_2_PARAMETERS: dict[str, Any] = {
    "columns": None,
    "exclude": [],
    "feature_weights": None,
    "min_cluster_size": None,
    "max_cluster_size": None,
}


def encode_parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters as JSON values, without credentials. A generator in `random_state` becomes None."""

    def encode(value: Any) -> Any:
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return None
        return redact_urls(os.fspath(value)) if isinstance(value, os.PathLike) else np.asarray(value).tolist()

    parameters = estimator.get_params(deep=False)
    for name, value in parameters.items():
        if isinstance(value, str):
            parameters[name] = redact_urls(value)
        elif name in ("init", "feature_weights") and not isinstance(value, os.PathLike | None):
            parameters[name] = "array"
    parameters = json.loads(json.dumps(parameters, default=encode))
    return {name: value for name, value in parameters.items() if (name, value) not in _VERSION_2_PARAMETERS.items()}


@redact_errors()
def is_replaceable(path: PathLike) -> bool:
    """Return whether `path` holds an earlier model or an empty file, such as one from ``tempfile``."""
    filesystem, name = get_filesystem(str(parse_location(path)))
    try:
        return not filesystem.size(name) or bool(read_archive(path, "model"))
    except OSError, ValueError:
        return False


def save_model(estimator: Any, path: PathLike, *, overwrite: bool, inputs: Sequence[Any] = ()) -> None:
    """Write the model in the lowest format version that holds it. `inputs` must not be replaced."""
    has_all_features = get_packed_centers(estimator).features is None
    fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_") and name[0] != "_"}
    fitted.pop("labels_", None)
    if estimator.cluster_offsets_ is None:
        fitted.pop("cluster_offsets_", None)
    arrays = {name: fitted.pop(name) for name in _ARRAYS if fitted.get(name) is not None}
    if "feature_names_in_" in fitted:
        fitted["feature_names_in_"] = list(fitted["feature_names_in_"])
    if estimator.feature_coordinates_ is not None:
        fitted["feature_coordinates_"] = base64.b64encode(estimator.feature_coordinates_.to_bytes()).decode()
    parameters = encode_parameters(estimator)
    if parameters.get("init") == "array":
        names = fitted.get("feature_names_in_")
        arrays["init"] = read_centers(open_centers(estimator.init, names, estimator.feature_coordinates_))
    needs_version_2 = (
        not has_all_features
        or not arrays.keys().isdisjoint(("feature_weights_", "cluster_offsets_"))
        or isinstance(parameters["feature_axis"], list)
        or not parameters.keys().isdisjoint(_VERSION_2_PARAMETERS)
    )
    header = {"estimator": type(estimator).__name__, "parameters": parameters, "attributes": fitted}
    write_archive(path, "model", header, arrays, format_version=1 + needs_version_2, overwrite=overwrite, inputs=inputs)


def load_model(classes: dict[str, type], path: PathLike) -> Any:
    """Return the estimator in the file, as the one of `classes` that saved it."""
    header, arrays = read_archive(path, "model")
    try:
        parameters = {name: _decode_sequence(name, value) for name, value in header["parameters"].items()}
        if "init" in arrays:
            parameters["init"] = arrays.pop("init")
        estimator = classes[header["estimator"]](**parameters)
        estimator.check_parameters()
        attributes = header["attributes"] | arrays
        if missing := [name for name in _REQUIRED if name not in attributes]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        if unknown := [name for name in attributes if not name.endswith("_") or name[0] == "_"]:
            raise ValueError(f"it has the unknown entries {unknown}")
        _check_arrays(arrays, attributes["n_features_in_"])
        attributes["cluster_centers_"] = np.array(arrays["cluster_centers_"], np.float64)
        if "feature_names_in_" in attributes:
            attributes["feature_names_in_"] = np.array(attributes["feature_names_in_"], object)
        if content := attributes.get("feature_coordinates_"):
            attributes["feature_coordinates_"] = Coordinates.from_bytes(base64.b64decode(content))
        vars(estimator).update({name: _decode_sequence(name, value) for name, value in attributes.items()})
        if estimator.feature_weights is not None and estimator.feature_weights_ is not None:
            estimator.feature_weights = _label_feature_weights(estimator)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"{redact_urls(str(path))} is not a valid daskmeans model file: {error}.") from error
    return estimator


def _label_feature_weights(model: Any) -> Any:
    """Return the fitted weights as a parameter that another fit matches by name or coordinate."""
    if hasattr(model, "feature_names_in_"):
        return dict(zip(model.feature_names_in_, model.feature_weights_.tolist(), strict=True))
    weights = model.feature_weights_.reshape(model.feature_shape_).copy()
    return weights if model.feature_coordinates_ is None else model.feature_coordinates_.to_data_array(weights)


def _decode_sequence(name: str, value: Any) -> Any:
    return tuple(value) if name in ("feature_axis", "feature_shape_") and isinstance(value, list) else value


def _check_arrays(arrays: dict[str, np.ndarray], feature_count: int) -> None:
    lengths = {"k": len(arrays["cluster_centers_"]), "d": feature_count, "p": 2}
    lengths["m"] = len(moved_rows := arrays.get("moved_rows_", np.empty((0, 2))))
    for name, array in arrays.items():
        if array.shape != tuple(lengths[axis] for axis in _ARRAYS[name]) or not (array.size or array is moved_rows):
            raise ValueError(f"{name} has shape {array.shape}")
        if array.dtype.kind not in "fi":
            raise ValueError(f"{name} has dtype {array.dtype}")
    if not ((moved_rows >= 0).all() and (moved_rows[:, 1] < lengths["k"]).all()):
        raise ValueError("moved_rows_ has a negative index or a label that is no cluster")
    is_left_out = np.isnan(arrays["cluster_centers_"]).all(axis=0)
    for name, array in arrays.items():
        if is_left_out.all() or not (np.isfinite(array) | (is_left_out if "d" in _ARRAYS[name] else False)).all():
            raise ValueError(f"{name} is not finite")
