"""Each module here is a section of the report: `run(report)`, called in a process of its own."""
