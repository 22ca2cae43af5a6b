# Tests of installing, each in a clean Debian root of its own. They need root. tests/debian/inside
# describes the ways, of which WAYS may name fewer.
SUITES_OF_DEBIAN ?= bookworm trixie
WAYS ?= source wheel pip conda aarch64
DEB = build/embcache_$(RELEASE)_$$(dpkg --print-architecture).deb

.PHONY: test-debian test-systemd
test-debian:
	@configs/setup build debian
	@$(MAKE) -s build/embcached build/demo $(if $(filter wheel,$(WAYS)),wheel)
	@for suite in $(SUITES_OF_DEBIAN); do tests/debian/run $$suite $(WAYS) || exit; done

# On Debian 12, which is where the release builds.
test-systemd:
	@configs/setup build debian
	@$(MAKE) -s -j1 deb build/demo wheel $(RELEASED)/built
	@$(MAKE) -s -C $(RELEASED) VARIANT=release NVCC=none WARNINGS= deb
	tests/debian/boot $(DEB) $(RELEASED)/$(DEB)
