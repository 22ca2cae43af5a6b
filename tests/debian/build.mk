# `make test-debian` installs the package, and then a clone, each into a clean Debian 12 root.
.PHONY: test-debian
test-debian: deb
	@configs/setup debian
	tests/debian/run build/embcache_$(RELEASE)_$$(dpkg --print-architecture).deb package source
