"""Classify handwritten digits by a bag of visual words: a histogram of each image's vector-quantized patches.

The images ship with scikit-learn: E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI.
"""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split

from daskmeans import KMeans

PATCH_SHAPE = (4, 4)


def extract_patches(images: np.ndarray) -> np.ndarray:
    """Return every patch of every image, with shape (image, patch, pixel)."""
    return sliding_window_view(images, PATCH_SHAPE, axis=(1, 2)).reshape(len(images), -1, np.prod(PATCH_SHAPE))


def count_words(vocabulary: KMeans, images: np.ndarray) -> np.ndarray:
    words = vocabulary.predict(extract_patches(images))  # shape (image, patch)
    return np.array([np.bincount(row, minlength=vocabulary.n_clusters) for row in words])


def main(word_count: int = 256, output_directory: Path = Path("output")) -> None:
    digits = load_digits()
    train_images, test_images, train_digits, test_digits = train_test_split(
        digits.images, digits.target, random_state=0
    )

    vocabulary = KMeans(word_count, feature_axis=-1, random_state=0).fit(extract_patches(train_images))
    classifier = RidgeClassifier().fit(count_words(vocabulary, train_images), train_digits)

    accuracy = classifier.score(count_words(vocabulary, test_images), test_digits)
    print(f"{word_count} words from {vocabulary.labels_.size:,} patches")
    print(f"Accuracy on {len(test_digits)} held-out images: {accuracy:.1%}")
    figure = Figure((6, 2), layout="constrained")
    figure.suptitle("The most frequent visual words")
    for position, word in enumerate(np.argsort(-vocabulary.cluster_sizes_)[:48], 1):
        axes = figure.add_subplot(4, 12, position, xticks=[], yticks=[])
        axes.imshow(vocabulary.cluster_centers_[word].reshape(PATCH_SHAPE), "gray_r", vmin=0, vmax=digits.images.max())
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "visual_words.png")


if __name__ == "__main__":
    typer.run(main)
