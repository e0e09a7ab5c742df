"""libos beside its peers. docs/performance.md gives the method of each row."""
