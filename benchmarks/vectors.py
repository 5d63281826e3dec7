"""Real vectors for the benchmarks: token embeddings of a public model, and SIFT descriptors of photographs."""

import ast
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

import numpy as np

_MODEL = "Xenova/all-MiniLM-L6-v2"  # Sentence-Transformers' MiniLM, in ONNX format
_PACKAGES = "scipy sklearn numpy pandas skimage dask distributed"
_WINDOW_TOKENS, _MAX_TEXT_TOKENS, _BATCH_WINDOWS = 62, 256, 64


def _read_docstrings(root: Path) -> Iterator[str]:
    """Yield the docstrings of the modules below `root`, without those of installed packages."""
    for path in sorted(path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts):
        try:
            nodes = ast.walk(ast.parse(path.read_bytes()))
        except SyntaxError, ValueError:
            continue
        documented = (node for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
        yield from filter(None, map(ast.get_docstring, documented))


def make_tokens(row_count: int) -> np.ndarray:
    """Return a unit vector of 384 features for each token of Python's and its libraries' docstrings, in text order."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json")).compile()
    session = InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"))
    roots = [Path(sysconfig.get_path("stdlib")), *(Path(find_spec(name).origin).parent for name in _PACKAGES.split())]
    texts = chain.from_iterable(dict.fromkeys(_read_docstrings(root)) for root in roots)
    encodings = (tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None) for text in texts)
    window_count = -(-row_count // _WINDOW_TOKENS)
    windows = np.empty((window_count, _WINDOW_TOKENS + 2), np.int64)
    windows[:, 0], windows[:, -1] = tokenizer.token_to_id("[CLS]"), tokenizer.token_to_id("[SEP]")
    tokens = chain.from_iterable(each.ids[:_MAX_TEXT_TOKENS] for each in encodings)
    windows[:, 1:-1] = np.reshape(list(islice(tokens, window_count * _WINDOW_TOKENS)), (window_count, -1))

    def embed_windows(ids: np.ndarray) -> np.ndarray:
        states = session.run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})[0]
        return np.concatenate(states[:, 1:-1])

    batches = np.split(windows, range(_BATCH_WINDOWS, window_count, _BATCH_WINDOWS))
    rows = np.concatenate(list(map(embed_windows, batches)))[:row_count]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def make_descriptors(images: list[np.ndarray], row_count: int) -> np.ndarray:
    """Return SIFT descriptors of 128 features at random points, sizes and angles of each of `images`."""
    import cv2

    generator, sift = np.random.default_rng(1), cv2.SIFT_create()

    def describe_image(image: np.ndarray) -> np.ndarray:
        upper_limits = image.shape[1], image.shape[0], 4, 360
        keypoints = generator.uniform((0, 0, 1.5, 0), upper_limits, (row_count // len(images), 4))
        return sift.compute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), [cv2.KeyPoint(*each) for each in keypoints])[1]

    return np.concatenate(list(map(describe_image, images)))
