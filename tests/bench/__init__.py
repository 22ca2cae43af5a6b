"""`make bench`: the workloads, their peers, and the report. docs/performance.md has the method."""
