"""Values that strain reduced precision, as functions of a generator and a shape."""

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: 1e7 + rng.normal(size=shape),
    "distant groups": lambda rng, shape: 1e6 * rng.integers(2, size=(shape[0], 1)) + rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(size=shape) ** 3,
    "ties": lambda rng, shape: rng.integers(3, size=shape).astype(float),
    "huge": lambda rng, shape: 1e140 * rng.normal(size=shape),
    "tiny": lambda rng, shape: 1e-140 * rng.normal(size=shape),
    "mixed scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-40, 40, size=(shape[0], 1)),
}
