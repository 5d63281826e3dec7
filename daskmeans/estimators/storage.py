"""Conversion of a fitted estimator to and from the model file."""

import json
import os
from typing import Any

import numpy as np

from daskmeans.io.archive import PathLike, read_archive, write_archive

# Each fitted array with its axes: k for clusters and d for features.
_ARRAYS = {"cluster_centers_": "kd", "cluster_sizes_": "k", "cluster_weights_": "k", "scale_": "d"}
_REQUIRED = ("cluster_centers_", "cluster_sizes_", "cluster_weights_", "inertia_", "n_iter_", "n_features_in_")


def encode_parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters as JSON values. A generator in `random_state` has none, and becomes None."""

    def encode(value: Any) -> Any:
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return None
        return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()

    parameters = estimator.get_params()
    if not isinstance(parameters.get("init", ""), str):
        parameters["init"] = "array"
    return json.loads(json.dumps(parameters, default=encode))


def save_model(estimator: Any, path: PathLike) -> None:
    fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_") and name[0] != "_"}
    fitted.pop("labels_", None)
    arrays = {name: fitted.pop(name) for name in _ARRAYS if fitted[name] is not None}
    if "feature_names_in_" in fitted:
        fitted["feature_names_in_"] = list(fitted["feature_names_in_"])
    parameters = encode_parameters(estimator)
    if parameters.get("init") == "array":
        init = estimator.init
        arrays["init"] = np.asarray(init.toarray() if hasattr(init, "toarray") else init, np.float64)
    header = {"estimator": type(estimator).__name__, "parameters": parameters, "attributes": fitted}
    write_archive(path, "model", header, arrays)


def load_model(classes: dict[str, type], path: PathLike) -> Any:
    """Return the estimator in the file, as the one of `classes` that saved it."""
    header, arrays = read_archive(path, "model")
    try:
        parameters = header["parameters"] | ({"init": arrays.pop("init")} if "init" in arrays else {})
        estimator = classes[header["estimator"]](**parameters)
        estimator.check_parameters()
        attributes = header["attributes"] | arrays
        if missing := [name for name in _REQUIRED if name not in attributes]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        if unknown := [name for name in attributes if not name.endswith("_") or name[0] == "_"]:
            raise ValueError(f"it has the unknown entries {unknown}")
        lengths = {"k": len(arrays["cluster_centers_"]), "d": attributes["n_features_in_"]}
        for name, array in arrays.items():
            if array.shape != tuple(lengths[axis] for axis in _ARRAYS[name]) or not array.size:
                raise ValueError(f"{name} has shape {array.shape}")
            if array.dtype.kind not in "fi" or not np.isfinite(array).all():
                raise ValueError(f"{name} is not finite")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid daskmeans model file: {error}.") from error
    if "feature_names_in_" in attributes:
        attributes["feature_names_in_"] = np.array(attributes["feature_names_in_"], object)
    vars(estimator).update(attributes, cluster_centers_=np.array(arrays["cluster_centers_"], np.float64))
    return estimator
