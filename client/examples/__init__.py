"""Models to run and to copy from: `python -m embcache.examples.dlrm --help`."""
