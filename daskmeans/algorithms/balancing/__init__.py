"""k-means with hard bounds on the row counts of the clusters."""
