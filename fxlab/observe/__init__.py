"""Recording: the hooks, snapshots, and the names of other people's patterns."""
