"""SQL jobs: scripts that run as under the plain client, or in batches where that is provably the same."""
