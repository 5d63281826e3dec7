"""The search at large k: neighboring clusters form regions, which independent tasks improve."""
