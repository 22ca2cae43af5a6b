"""What the pytest suites share: a real daemon to run, and a plain reference to hold it to."""
