"""``algorithm="auto"``: a search on a sample, which passes over all rows verify and finish."""
